#pragma once

#include <ATen/core/Tensor.h>

#include "common/numeric/view.h"

namespace rankwise {

DType dtype_of(at::ScalarType type);
at::ScalarType scalar_type_of(DType dtype);

/// A view that keeps `tensor` alive; of a copy, if it is not on the CPU.
TensorView view_of(const at::Tensor& tensor);

/// A tensor to read from, on the memory of `view`; on a copy, if that is misaligned.
at::Tensor tensor_of(const TensorView& view);

}  // namespace rankwise
