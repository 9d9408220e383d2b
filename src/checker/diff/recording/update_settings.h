#pragma once

#include <optional>
#include <string>

#include "checker/diff/recording/pairing.h"
#include "checker/diff/recording/update.h"

namespace rankwise::recording {

/// "; lr is 0.02, and 0.01 in the reference"
std::string differences(const OptimizerSettings* ours, const OptimizerSettings* theirs);

/// The reference's settings for a weight in `step`, with those of `ours` that differ only as the
/// tensors do that they are computed from.
OptimizerSettings due_settings(const Pairing& pairing, const Weight& weight, int step,
                               const OptimizerSettings* ours, OptimizerSettings theirs);

/// A step can be smaller than the weight's rounding, as in bf16 or early in a warm-up. Its values
/// then pass under any settings, and even with no optimizer.
std::optional<Judgement> judge_settings(const Pairing& pairing, const Subject& subject,
                                        const Weight& weight, const Update& ours,
                                        const OptimizerSettings& theirs);

}  // namespace rankwise::recording
