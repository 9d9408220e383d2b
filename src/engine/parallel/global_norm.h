#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "rankwise/group.h"

// The norm of all ranks' `parts`, which are contiguous, taken together.
namespace rankwise {

double norm_over(const std::vector<at::Tensor>& parts, const Group& group, c10::Device device);

/// The same bits however fp32 elements are dealt to parts and ranks. Stages and ZeRO follow no
/// tree, so each square is rounded to a grid that the greatest one fixes, on which sums are exact.
double norm_on_grid(const std::vector<at::Tensor>& parts, const Group& group);

}  // namespace rankwise
