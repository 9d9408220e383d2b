#pragma once

#include <vector>

#include "checker/check/comparison.h"

namespace rankwise::check {

/// About the numbers that steer `step` and are no tensors, as a drawn task or a scheduled weight.
std::vector<Doubt> doubts_about_numbers(const RunComparison& runs, int step);

}  // namespace rankwise::check
