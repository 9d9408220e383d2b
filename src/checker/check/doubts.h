#pragma once

#include <string>

#include "checker/check/activations.h"
#include "checker/check/gradients.h"

// Gathers the reasons for which gradients may differ with no fault in the run.
namespace rankwise::check {

/// Adds those that come of weights that were paired by a guess.
void doubt_pairing(RunComparison& runs);

/// Whether the steps do not take their batches in one proportion in all runs, as where a batch is
/// skipped for its loss, or a step ends at a count of tokens.
bool has_uneven_steps(const RunComparison& runs);

/// The first doubt that the step's own results do not lift, or "".
std::string standing_doubt(const RunComparison& runs, int step, const Forward& forward,
                           const std::vector<Gradient>& gradients,
                           const std::vector<Judgement>& judgements);

}  // namespace rankwise::check
