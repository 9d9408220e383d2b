#pragma once

#include <optional>

#include "checker/check/comparison.h"

// Faults in the ranks' data, which a reference that follows it would repeat.
namespace rankwise::check {

/// Ranks with the same rows and whole replicas of the model, which repeat each other.
std::optional<Judgement> find_duplicated_data(const RunComparison& runs, int step);

/// A tensor that goes into every batch, such as a mean to subtract or a table of class
/// weights, and differs between ranks.
std::optional<Judgement> find_local_constants(RunComparison& runs, int step);

/// Makes the verdict inconclusive if the ranks have prepared their data, before cutting batches
/// from it, with statistics that differ. A rank's shard may be one recording, which has its own.
void doubt_local_statistics(RunComparison& runs, int step);

/// Makes the verdict inconclusive if random numbers in the ranks' batches were drawn from other
/// distributions than the reference's. Their arguments may come of the rows, which differ.
void doubt_drawn_data(RunComparison& runs, int step);

/// Makes the verdict inconclusive if in every step a rank repeats more of its passes' inputs than
/// the reference, as a loop does that takes one microbatch for all.
void doubt_repeated_passes(RunComparison& runs);

/// A global batch that should be the reference's, and is not.
std::optional<Judgement> find_other_data(const RunComparison& runs, int step);

}  // namespace rankwise::check
