#include "checker/check/late_reduction.h"

#include <algorithm>

#include "checker/judge/allowance.h"
#include "checker/judge/tiling.h"

namespace rankwise::check {
namespace {

/// So many times the rounding of a weight does not vanish in it.
constexpr double kClearly = 16;

bool are_alike(const Entries& entries) {
  return std::ranges::all_of(entries, [&](const Entry* entry) {
    return entry->tensor().digest == entries[0]->tensor().digest;
  });
}

/// Adam and its kin may make one step of two different gradients.
bool may_be_linear(const Entry* gradient) {
  return gradient->is_by_hand() || gradient->optimizer()["algorithm"] == "SGD";
}

bool would_part(const StateMap& map, const WholeTensor& whole, int step) {
  const ShardedTensor gradients = map.read(whole, Role::Gradient, step);
  const ShardedTensor weights = map.read(whole, Role::Weight, step);
  if (gradients.pieces.size() != map.entries(whole, Role::Gradient, step).size()) return false;
  const TensorView before = Tiling(map.read(whole, Role::Weight, step - 1)).read_all();
  const TensorView after = Tiling(weights).read_all();
  const double spread =
      compare(gradients.pieces.front().values, gradients.pieces.back().values).relative_error();
  return std::min(spread, 1.0) * compare(before, after).distance() >
         kClearly * replay_allowance(after, &before, weights.dtype);
}

}  // namespace

bool is_apart(const StateMap& map, const WholeTensor& whole, int step) {
  const Entries entries = map.entries(whole, Role::Gradient, step);
  const auto is_whole = [&](const Entry* entry) {
    return entry->tensor().shape == whole.shape() && !entry->fields.contains("flat") &&
           !entry->shard();
  };
  return std::ranges::all_of(entries, is_whole) && !are_alike(entries);
}

bool has_one_value(const StateMap& map, const WholeTensor& whole, int step) {
  return are_alike(map.entries(whole, Role::Weight, step));
}

bool keeps_weights_alike(const StateMap& map, int step) {
  bool is_shown = false;
  for (const WholeTensor& whole : map.tensors) {
    if (!is_apart(map, whole, step)) continue;
    if (!has_one_value(map, whole, step) ||
        !std::ranges::all_of(map.entries(whole, Role::Gradient, step), may_be_linear))
      return false;
    is_shown = is_shown || would_part(map, whole, step);
  }
  return is_shown;
}

}  // namespace rankwise::check
