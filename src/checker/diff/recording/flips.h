#pragma once

#include <vector>

#include "checker/diff/recording/run.h"
#include "checker/recording/recording.h"
#include "common/sharding/sharded_tensor.h"

namespace rankwise::recording {

/// The relative errors that flips could cause.
struct Flips {
  double in_backward = 0;
  double in_forward = 0;
};

/// Looks, in two tensors that agree up to rounding, for values on opposite sides of a kink: of
/// zero, as for ReLU, or of the last place that a top-k or a max pool keeps.
Flips find_flips(const ShardedTensor& candidate, const TensorView& reference,
                 const std::vector<Kink>& kinks);

/// Those of the jumps that no output shows.
Flips unseen_flips(const std::vector<Kink>& kinks);

/// Whether two tensors of whole numbers differ by no more than the decisions up to `step` that were
/// near things, as a histogram of predictions may.
bool may_count_flips(const Run& reference, int step, const ShardedTensor& actual,
                     const TensorView& expected);

}  // namespace rankwise::recording
