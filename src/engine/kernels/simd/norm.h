#pragma once

#include <cstdint>

#include "engine/kernels/simd/elements.h"

namespace rankwise::simd {

/// Rows that are normalized one by one.
struct NormRows {
  int64_t count, width;
  float eps;
  Elements x;
  const float* weight;
  /// Null for RMSNorm, which does not subtract the mean either.
  const float* bias;
  /// For each row, its mean and the inverse of its deviation, which `normalize` writes.
  float* statistics;
};

void normalize(const NormRows& rows, Elements y);
/// The rows of `weight_terms` add up to the weight's gradient.
void normalize_backward(const NormRows& rows, Elements dy, Elements dx, float* weight_terms);

}  // namespace rankwise::simd
