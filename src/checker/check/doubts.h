#pragma once

#include <string>

#include "checker/check/activations.h"
#include "checker/check/gradients.h"

// Gathers the reasons for which gradients may differ with no fault in the run.
namespace rankwise::check {

/// Adds those that come of weights that were paired by a guess.
void doubt_pairing(RunComparison& runs);

/// The first doubt that the step's own results do not lift, or "".
std::string standing_doubt(const RunComparison& runs, int step, const Forward& forward,
                           const std::vector<Gradient>& gradients,
                           const std::vector<Judgement>& judgements);

}  // namespace rankwise::check
