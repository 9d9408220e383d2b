#include "rankwise/placement.h"

#include <gtest/gtest.h>

#include <random>

#include "common/base/shape.h"
#include "support/scratch.h"

namespace rankwise {
namespace {

TEST(Placement, FusedBlocksAreEachSplitInWholeUnits) {
  const Placement qkv{{{.axis = {2, 1}, .dim = 1, .unit = 2, .blocks = 3}}};
  EXPECT_EQ(qkv.shard({4, 18}, 0).ranges[1], (std::vector<Range>{{0, 4}, {6, 10}, {12, 16}}));
  EXPECT_EQ(qkv.shard({4, 18}, 1).ranges[1], (std::vector<Range>{{4, 6}, {10, 12}, {16, 18}}));
}

TEST(Placement, RefusesAUnitThatDoesNotDivide) {
  const Placement heads{{{.axis = {2, 1}, .unit = 4}}};
  EXPECT_CONTAINS(error_of([&] { heads.shard({10}, 0); }), "units of 4");
}

TEST(Placement, ShardsTileTheTensor) {
  std::mt19937 random(1);
  const auto upto = [&](int most) { return static_cast<int>(random() % most) + 1; };
  for (int round = 0; round < 300; ++round) {
    const int blocks = upto(3);
    const int unit = upto(3);
    const Shape whole{upto(7) - 1, blocks * unit * upto(5)};
    Placement placement;
    int ranks = 1;
    for (int i = 0; i < 3; ++i) {
      const Axis axis{upto(4), ranks};
      placement.splits.push_back(i == 0 ? Split{axis, 1, unit, blocks} : Split{axis, upto(2) - 1});
      ranks *= axis.size;
    }
    std::vector<int> holders(element_count(whole));
    for (int rank = 0; rank < ranks; ++rank) {
      for (const Box& box : placement.shard(whole, rank).boxes()) {
        for (int64_t i = 0; i < element_count(box.shape); ++i) {
          const int64_t row = box.origin[0] + i / box.shape[1];
          ++holders.at(row * whole[1] + box.origin[1] + i % box.shape[1]);
        }
      }
    }
    EXPECT_EQ(holders, std::vector<int>(holders.size(), 1)) << "round " << round;
  }
}

}  // namespace
}  // namespace rankwise
