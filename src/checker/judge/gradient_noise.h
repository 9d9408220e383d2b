#pragma once

#include <functional>
#include <span>

#include "checker/judge/allowance.h"
#include "common/sharding/sharded_tensor.h"

namespace rankwise {

/// The ranks' own terms of a gradient. They may cancel, and their rounding does not.
struct Terms {
  /// The greatest, if that is known, times any factor that all gradients share.
  double norm = 0;
  /// Whether the ranks make far less of them than the reference's gradient.
  std::function<bool()> fall_short;
};

bool falls_short(const ShardedTensor& actual, const TensorView& expected);

/// One of a step's gradients, as one calibration run has measured it.
struct GradientNoise {
  Noise* noise = nullptr;
  int64_t elements = 0;
  Terms terms;
};

/// Raises each gradient's noise to what the others show it to be at least, and marks those that
/// are negligible. None ends below `least_ulps` of a typical gradient of its size.
void pool_noise(std::span<const GradientNoise> gradients, DType precision, double least_ulps = 0);

}  // namespace rankwise
