#pragma once

#include "checker/check/data_plan.h"
#include "checker/check/run_data.h"

namespace rankwise::check {

/// Adds to `plan` which of the candidate's rows take the place of each of the reference's sources
/// in `step`, and what about that is in doubt.
void deal_step(int step, const RunData& candidate, const RunData& reference,
               const DataChoice& choice, DataPlan& plan);

}  // namespace rankwise::check
