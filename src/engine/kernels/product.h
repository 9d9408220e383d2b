#pragma once

#include <ATen/core/Tensor.h>

namespace rankwise {

/// The matrix product. On a CPU, that of 16-bit floats is computed and returned in fp32.
at::Tensor product(const at::Tensor& a, const at::Tensor& b);

/// The same with `bias`, if that is defined, added to each row.
at::Tensor product(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias);

/// Adds every row of `matrix` to `sums`, which is wide and contiguous.
void add_rows(const at::Tensor& sums, const at::Tensor& matrix);

/// `sums[ids[i]] += rows[i]`, where ids may repeat, in an order that is the same in every run.
void add_to_rows(const at::Tensor& sums, const at::Tensor& ids, const at::Tensor& rows);

/// `sum += a * b`, or `sum = a * b` if it is undefined.
void add_product(at::Tensor& sum, const at::Tensor& a, const at::Tensor& b);

}  // namespace rankwise
