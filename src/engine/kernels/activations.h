#pragma once

#include <ATen/core/Tensor.h>

namespace rankwise {

/// GELU in its tanh approximation. Differentiable.
at::Tensor gelu_tanh(const at::Tensor& x);

}  // namespace rankwise
