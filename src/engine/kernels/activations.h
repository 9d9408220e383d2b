#pragma once

#include <ATen/core/Tensor.h>

namespace rankwise {

// All are differentiable.
at::Tensor gelu(const at::Tensor& x);
at::Tensor gelu_tanh(const at::Tensor& x);
at::Tensor silu(const at::Tensor& x);

}  // namespace rankwise
