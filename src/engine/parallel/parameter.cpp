#include "engine/parallel/parameter.h"

#include <algorithm>

#include "common/sharding/shares.h"

namespace rankwise {
namespace {

at::Tensor rows_of(const at::Tensor& local, Axis zero, int rank) {
  if (zero.size == 1) return local;
  const Range rows = share(local.size(0), zero.size, zero.coordinate(rank));
  return local.narrow(0, rows.begin, rows.size());
}

}  // namespace

at::Tensor Parameter::own_value(int rank) const {
  return rows_of(kept_value.detach(), shards_value() ? Axis{} : zero, rank);
}

at::Tensor Parameter::own_gradient(int rank) const {
  return rows_of(kept_gradient, shards_gradient() ? Axis{} : zero, rank);
}

Placement Parameter::state_placement() const {
  Placement state = placement;
  if (zero.size > 1) state.splits.push_back({.axis = zero});
  return state;
}

bool Parameter::is_led_by(int rank, const Mesh& mesh) const {
  return mesh.pipeline.coordinate(rank) == stages.front() &&
         std::ranges::all_of(mesh.grid, [&](Axis axis) {
           return axis.coordinate(rank) == 0 ||
                  std::ranges::count(placement.splits, axis, &Split::axis) > 0;
         });
}

}  // namespace rankwise
