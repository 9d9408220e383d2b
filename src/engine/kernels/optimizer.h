#pragma once

#include <ATen/core/Tensor.h>

#include "engine/kernels/simd.h"

namespace rankwise {

/// Updates `weight` and the moments in place. All are contiguous and of one shape and dtype.
void adamw_update(const simd::AdamWStep& step, const at::Tensor& gradient, const at::Tensor& weight,
                  const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq);

/// Of a contiguous tensor, summed in fp64.
double sum_of_squares(const at::Tensor& values);

}  // namespace rankwise
