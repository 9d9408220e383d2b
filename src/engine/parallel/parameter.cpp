#include "engine/parallel/parameter.h"

#include <algorithm>

namespace rankwise {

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
