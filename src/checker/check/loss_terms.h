#pragma once

#include <string>

#include "checker/check/run_log.h"

namespace rankwise::check {

/// Why no verdict holds if, on the run's rows, the `reference` still divides its loss by the size
/// of the batch that it had in the `probe`. It then takes a sum for a mean. Empty if it does not.
std::string doubt_from_fixed_divisor(const RunLog& probe, const RunLog& reference);

}  // namespace rankwise::check
