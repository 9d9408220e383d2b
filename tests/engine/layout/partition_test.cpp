#include "engine/layout/partition.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>

#include "support/reference_tables.h"
#include "support/scratch.h"

namespace rankwise {
namespace {

double sum_of(std::span<const double> costs) { return std::reduce(costs.begin(), costs.end()); }

/// The least that the costliest part can be, by trying every cut.
double best_bottleneck(std::span<const double> costs, size_t parts) {
  if (parts == 1) return sum_of(costs);
  double best = INFINITY;
  for (size_t cut = 1; cut + parts - 1 <= costs.size(); ++cut) {
    best = std::min(
        best, std::max(sum_of(costs.first(cut)), best_bottleneck(costs.subspan(cut), parts - 1)));
  }
  return best;
}

TEST(Partition, IsThatOfInternEvo) {
  for (const auto& table : reference_table("layer_partitions")) {
    const Layout layout{.pp = table["stages"], .chunks = table["chunks"]};
    if (table.contains("refused")) {
      EXPECT_CONTAINS(
          error_of([&] { partition_layers(table["layers"], layout); }),
          table["refused"] == "stage_without_layers" ? "without layers" : "multiple of chunks");
      continue;
    }
    nlohmann::json parts;
    for (const auto& stage : partition_layers(table["layers"], layout)) {
      parts.push_back(nlohmann::json::array());
      for (const Range& range : stage) parts.back().push_back({range.begin, range.end});
    }
    EXPECT_EQ(parts, table["parts"]);
  }
}

TEST(Partition, BalancedPartsTileTheLayersAndCannotBeBeaten) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 300; ++trial) {
    const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
    const Layout layout{.pp = up_to(3), .chunks = up_to(2), .balance = true};
    std::vector<double> costs(static_cast<size_t>(layout.chunks) * (layout.pp + up_to(4) - 1));
    for (double& cost : costs) cost = up_to(up_to(20)) - 1;
    const Parts parts = partition_layers(static_cast<int>(costs.size()), layout, costs);

    const int count = layout.pp * layout.chunks;
    int64_t end = 0;
    double bottleneck = 0;
    for (int i = 0; i < count; ++i) {
      const Range part = parts[i % layout.pp][i / layout.pp];
      ASSERT_EQ(part.begin, end);
      ASSERT_GT(part.size(), 0);
      end = part.end;
      bottleneck = std::max(bottleneck, sum_of(std::span(costs).subspan(part.begin, part.size())));
    }
    EXPECT_EQ(end, costs.size());
    EXPECT_EQ(bottleneck, best_bottleneck(costs, count));
  }
}

TEST(Partition, StagesBeforeACostlyHeadShareEvenly) {
  const std::vector<double> costs{1, 1, 1, 1, 1, 1, 9};
  EXPECT_EQ(partition_layers(7, {.pp = 4, .balance = true}, costs),
            (Parts{{{0, 2}}, {{2, 4}}, {{4, 6}}, {{6, 7}}}));
  EXPECT_EQ(partition_layers(7, {.pp = 4}, costs), partition_layers(7, {.pp = 4}));
}

TEST(Partition, RefusesCostsThatDoNotFit) {
  const auto refusal = [](const std::vector<double>& costs) {
    return error_of([&] { partition_layers(2, {.pp = 2, .balance = true}, costs); });
  };
  EXPECT_CONTAINS(refusal({1}), "has 1 number for 2 layers");
  EXPECT_CONTAINS(refusal({1, -1}), "gives layer 1 the cost -1");
  EXPECT_CONTAINS(refusal({NAN, 1}), "gives layer 0 the cost nan");
}

}  // namespace
}  // namespace rankwise
