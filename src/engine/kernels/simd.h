#pragma once

#include <cstdint>

// Loops over contiguous memory, dispatched to the best instruction set at run time. An element's
// result does not depend on where it stands, so a tensor gives the same bits however it is split.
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

/// Summed in fp64.
double sum_of_squares(const float* values, int64_t count);

/// Adds every row of `x` to `sums`.
void add_rows(const float* x, float* sums, int64_t rows, int64_t width);

/// The tanh approximation, and its derivative.
void gelu(const float* x, float* y, float* slope, int64_t count);

/// Writes exp(x - shift), and returns its sum.
float shifted_exponentials(const float* x, float shift, float* y, int64_t count);

}  // namespace rankwise::simd
