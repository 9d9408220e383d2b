#pragma once

#include <optional>

#include "common/sharding/sharded_tensor.h"

// In 16 bits a whole update may lie within the weight's rounding, so a distance says little. But it
// tips certain elements to their next value, and a right one tips nearly the same.
namespace rankwise {

/// So many elements do not all lie at a tie of rounding by chance.
constexpr int64_t kNoChance = 16;

struct Misstep {
  /// As a share of the change that rounding to the nearest leaves.
  double error = 0;
  /// What the weight's change is of that one.
  double factor = 0;
  /// Whether it could come of carrying the rounding error along, or of rounding at random.
  bool may_round_otherwise = false;
};

/// Nothing if `after` is wider than 16 bits, or near `expected` as that is stored.
std::optional<Misstep> find_misstep(const ShardedTensor& after, const TensorView& expected,
                                    const TensorView& before);

}  // namespace rankwise
