#pragma once

#include "checker/check/comparison.h"

namespace rankwise::check {

/// Makes the verdict inconclusive if followed data is made with a fixed tensor that the reference
/// has with other values, such as a mean to subtract or a table of class weights.
void doubt_ingredients(RunComparison& runs, int step);

}  // namespace rankwise::check
