#pragma once

#include <ATen/core/Tensor.h>

#include "engine/kernels/simd/elementwise.h"

namespace rankwise {

/// Updates `weight` and the moments in place. All are contiguous and of one shape and dtype.
void adamw_update(const simd::AdamWStep& step, const at::Tensor& gradient, const at::Tensor& weight,
                  const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq);

/// `value.copy_(master)`, for contiguous tensors. ATen's loop for bf16 is far from memory's speed.
void round_master(const at::Tensor& master, const at::Tensor& value);

/// Of a contiguous tensor, summed in fp64.
double sum_of_squares(const at::Tensor& values);

}  // namespace rankwise
