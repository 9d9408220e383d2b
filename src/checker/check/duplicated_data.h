#pragma once

#include <optional>

#include "checker/check/comparison.h"

// Work that the ranks do more often than the reference would.
namespace rankwise::check {

/// Ranks with the same rows and whole replicas of the model, which repeat each other.
std::optional<Judgement> find_duplicated_data(RunComparison& runs, int step);

/// Makes the verdict inconclusive if in every step a rank repeats more of its passes' inputs than
/// the reference, as a loop does that takes one microbatch for all.
void doubt_repeated_passes(RunComparison& runs);

}  // namespace rankwise::check
