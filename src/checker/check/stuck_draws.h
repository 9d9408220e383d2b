#pragma once

#include "checker/check/comparison.h"

namespace rankwise::check {

/// Following would hide a rank that draws the same numbers in every step, as from a seed that it
/// sets again. That is a doubt, unless the reference does so too.
void doubt_stuck_draws(RunComparison& runs);

}  // namespace rankwise::check
