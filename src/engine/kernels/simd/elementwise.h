#pragma once

#include <cstdint>

#include "engine/kernels/simd/elements.h"

namespace rankwise::simd {

struct AdamWStep {
  /// Multiplies the gradient first: this is how clipping is applied.
  double gradient_scale;
  double beta1, beta2, eps;
  /// 1 - lr * weight_decay
  double decay;
  /// lr / (1 - beta1^t)
  double step_size;
  /// sqrt(1 - beta2^t)
  double root_correction;
};

void adamw(const AdamWStep& step, const float* gradient, float* weight, float* exp_avg,
           float* exp_avg_sq, int64_t count);
void adamw(const AdamWStep& step, const double* gradient, double* weight, double* exp_avg,
           double* exp_avg_sq, int64_t count);

enum class Activation { Gelu, GeluTanh, Silu };

/// Writes the function and its derivative.
void activate(Activation kind, Elements x, Elements y, float* slope, int64_t count);

// `y` may be `x` in these.
void multiply_each(const float* x, Elements factors, Elements y, int64_t count);
void multiply_all(const float* x, float factor, Elements y, int64_t count);

}  // namespace rankwise::simd
