#pragma once

#include "checker/check/comparison.h"

namespace rankwise::check {

/// Makes the verdict inconclusive if a pipeline's stages each make their part of the batch, and
/// choose other examples. A reference that follows would get the same wrong pairs.
void doubt_stage_data(RunComparison& runs);

}  // namespace rankwise::check
