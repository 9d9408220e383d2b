#pragma once

#include <optional>

#include "checker/check/comparison.h"

// Faults in the ranks' data, which a reference that follows it would repeat.
namespace rankwise::check {

/// `source` may be null.
Judgement fault_in_batch(const Entry* source, int step, const char* mistake, std::string detail,
                         std::vector<int> ranks);

/// A tensor that goes into every batch, such as a mean to subtract or a table of class
/// weights, and differs between ranks.
std::optional<Judgement> find_local_constants(RunComparison& runs, int step);

/// Makes the verdict inconclusive if the ranks have prepared their data, before cutting batches
/// from it, with statistics that differ. A rank's shard may be one recording, which has its own.
void doubt_local_statistics(RunComparison& runs, int step);

/// Makes the verdict inconclusive if random numbers in the ranks' batches were drawn from other
/// distributions than the reference's. Their arguments may come of the rows, which differ.
void doubt_drawn_data(RunComparison& runs, int step);

/// A global batch that should be the reference's, and is not.
std::optional<Judgement> find_other_data(const RunComparison& runs, int step);

}  // namespace rankwise::check
