#pragma once

#include <string>

#include "rankwise/report.h"

namespace rankwise {

/// "the gradient of h.0.bias"
std::string subject_of(const Finding& finding);

}  // namespace rankwise
