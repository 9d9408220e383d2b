#include "engine/layout/partition.h"

#include <algorithm>
#include <numeric>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/sharding/shares.h"
#include "engine/layout/rules.h"

namespace rankwise {
namespace {

/// Part i holds the layers from `cuts[i]` up to `cuts[i + 1]`.
using Cuts = std::vector<int64_t>;

Cuts cut_by_count(int layers, const Layout& layout) {
  const int per_chunk = layers / layout.chunks;
  Cuts cuts{0};
  for (int chunk = 1; chunk <= layout.chunks; ++chunk) {
    for (int later = layout.pp - 1; later >= 0; --later) {
      cuts.push_back(int64_t{chunk} * per_chunk - share(per_chunk, layout.pp, later).begin);
    }
  }
  return cuts;
}

/// Fills the parts up to `most` from the last, which holds the fewest activations. The first cut
/// is above 0 if layers are left over.
Cuts fill(std::span<const double> costs, int parts, double most) {
  Cuts cuts(parts + 1, std::ssize(costs));
  for (int part = parts - 1; part >= 0; --part) {
    int64_t begin = cuts[part + 1];
    for (double load = 0; begin > part && load + costs[begin - 1] <= most;) load += costs[--begin];
    cuts[part] = begin;
  }
  return cuts;
}

Cuts fill_tightly(std::span<const double> costs, int parts) {
  double too_little = 0;
  double enough = 2 * std::reduce(costs.begin(), costs.end());
  for (int halving = 0; halving < 100; ++halving) {
    const double most = std::midpoint(too_little, enough);
    (fill(costs, parts, most).front() == 0 ? enough : too_little) = most;
  }
  return fill(costs, parts, enough);
}

Cuts cut_by_cost(std::span<const double> costs, int parts) {
  Cuts cuts(parts + 1, std::ssize(costs));
  // Filling leaves all the slack in the first parts, so those before the costliest are dealt again.
  while (parts > 0) {
    std::ranges::copy(fill_tightly(costs.first(cuts[parts]), parts), cuts.begin());
    std::vector<double> loads(parts);
    for (int i = 0; i < parts; ++i) {
      loads[i] = std::reduce(costs.begin() + cuts[i], costs.begin() + cuts[i + 1]);
    }
    parts = static_cast<int>(std::ranges::max_element(loads) - loads.begin());
  }
  return cuts;
}

}  // namespace

Parts partition_layers(int layers, const Layout& layout, std::span<const double> costs) {
  check_layout(layout, {.layers = layers});
  check_costs(costs, layers);
  const int count = layout.pp * layout.chunks;
  const Cuts cuts =
      layout.balance && !costs.empty() ? cut_by_cost(costs, count) : cut_by_count(layers, layout);
  Parts parts(layout.pp);
  for (int i = 0; i < count; ++i) parts[i % layout.pp].push_back({cuts[i], cuts[i + 1]});
  return parts;
}

void check_costs(std::span<const double> costs, int layers) {
  if (!costs.empty() && std::ssize(costs) != layers) {
    fail("Model::costs has {} for {}. Give one for each layer, or none.",
         counted(std::ssize(costs), "number"), counted(layers, "layer"));
  }
  for (const double& cost : costs) {
    if (cost >= 0 && cost <= 1e100) continue;
    fail("Model::costs gives layer {} the cost {}. Give a number from 0 to 1e100.",
         &cost - costs.data(), cost);
  }
}

}  // namespace rankwise
