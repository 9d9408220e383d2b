#pragma once

#include <span>

#include "checker/judge/allowance.h"

namespace rankwise {

/// One of a step's gradients, as one calibration run has measured it.
struct GradientNoise {
  Noise* noise = nullptr;
  int64_t elements = 0;
  /// The norm of the ranks' own terms of it, if that is known, times any factor that all gradients
  /// share. Terms may cancel, and their rounding does not.
  double norm_of_terms = 0;
};

/// Raises each gradient's noise to what the others show it to be at least, and marks those that
/// are negligible. None ends below `least_ulps` of a typical gradient of its size.
void pool_noise(std::span<const GradientNoise> gradients, DType precision, double least_ulps = 0);

}  // namespace rankwise
