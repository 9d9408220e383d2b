#pragma once

#include "checker/check/phase_runs.h"

// What is data, and how the ranks' rows are joined, are guesses. An alarm may come of a wrong one.
namespace rankwise::check {

/// Lets the reference follow by `guide`, and in other ways where one of them may explain an alarm.
Report follow_with_second_guesses(PhaseRuns& runs, const Guide& guide, nlohmann::json settings);

}  // namespace rankwise::check
