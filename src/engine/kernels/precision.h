#pragma once

#include <ATen/ATen.h>

namespace rankwise {

/// The fewest elements that are worth a thread.
constexpr int64_t kGrain = 32768;

/// The type of sums, gradients and master weights: fp32, unless the work is in fp64.
inline at::ScalarType wide_type(at::ScalarType type) {
  return type == at::kDouble ? at::kDouble : at::kFloat;
}

inline at::Tensor widened(const at::Tensor& tensor) {
  return tensor.to(wide_type(tensor.scalar_type()));
}

/// Most CPUs multiply 16-bit floats fifty times slower than fp32, so there they are widened.
inline at::Tensor for_matmul(const at::Tensor& tensor) {
  return tensor.is_cpu() ? widened(tensor) : tensor;
}

/// Whether our SIMD kernels take this tensor. ATen is the path for all others.
inline bool takes_fused_path(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.scalar_type() != at::kDouble;
}

}  // namespace rankwise
