#pragma once

#include <ATen/core/Tensor.h>

#include <utility>

#include "engine/kernels/row_sums.h"

// The halves of a softmax, between which the ranks that split a row must meet.
namespace rankwise {

/// Minus infinity for rows of no elements.
at::Tensor row_maxima(const at::Tensor& scores);

/// exp(scores - shifts) for each row, widened, and each row's sum, whose leaves are halved shares
/// of the row.
std::pair<at::Tensor, at::Tensor> shifted_exponentials(const at::Tensor& scores,
                                                       const at::Tensor& shifts,
                                                       int64_t leaves = 1);

/// Each row of `shifted_exponentials`' matrix times its factor, as `type`. It may overwrite
/// `matrix`.
at::Tensor scaled_rows(const at::Tensor& matrix, const at::Tensor& factors, at::ScalarType type);

/// The sum of log(`row_sums`) - `margins` over the rows that `counts` marks, in fp64.
at::Tensor summed_loss(const at::Tensor& row_sums, const at::Tensor& margins,
                       const at::Tensor& counts, LeafRows leaf_rows = {});

}  // namespace rankwise
