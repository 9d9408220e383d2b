#pragma once

#include <string>

#include "checker/check/guide.h"
#include "rankwise/report.h"

namespace rankwise::check {

/// Why `root` may come of weights that the program changes only for a pass, as SAM does. Else "".
std::string doubt_from_trial_weights(const Guide& guide, const Finding& root);

}  // namespace rankwise::check
