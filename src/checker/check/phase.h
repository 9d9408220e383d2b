#pragma once

#include "checker/check/phase_runs.h"

// The runs of one precision: the candidate, the reference as it is (the probe), the reference
// following the candidate, and that again in wider types (the calibration run).
namespace rankwise::check {

/// Returns whether it computes in 16 bits.
bool record_candidate(PhaseRuns& runs);
Report follow_and_judge(PhaseRuns& runs);

}  // namespace rankwise::check
