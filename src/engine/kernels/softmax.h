#pragma once

#include <ATen/core/Tensor.h>

#include <utility>

// The halves of a softmax, between which the ranks that split a row must meet.
namespace rankwise {

/// Minus infinity for rows of no elements.
at::Tensor row_maxima(const at::Tensor& scores);

/// exp(scores - shifts) for each row of a wide matrix, and each row's sum.
std::pair<at::Tensor, at::Tensor> shifted_exponentials(const at::Tensor& scores,
                                                       const at::Tensor& shifts);

}  // namespace rankwise
