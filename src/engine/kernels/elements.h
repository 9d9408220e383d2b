#pragma once

#include <ATen/ATen.h>

#include "engine/kernels/simd/elements.h"

// Tensors as the SIMD kernels read and write them: contiguous, and bf16 or fp32.
namespace rankwise {

/// The type in which kernels take or give values of `type`.
inline at::ScalarType kernel_type(at::ScalarType type) {
  return type == at::kBFloat16 ? type : at::kFloat;
}

inline at::Tensor for_kernel(const at::Tensor& tensor) {
  return tensor.to(kernel_type(tensor.scalar_type())).contiguous();
}

inline simd::Elements elements_of(const at::Tensor& tensor) {
  return {tensor.data_ptr(), tensor.scalar_type() == at::kBFloat16};
}

}  // namespace rankwise
