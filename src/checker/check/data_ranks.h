#pragma once

#include <vector>

#include "checker/check/run_log.h"

namespace rankwise::check {

/// The sources that one use of data had in a step, such as the labels of each microbatch. A source
/// is where a batch is made: a DataLoader, or an operation that draws or indexes one.
using Slot = Entries;

/// The ranks that work on one share of a step's batch: tensor, context and pipeline peers.
struct DataRank {
  std::vector<int> ranks;
  /// In the order of their first use.
  std::vector<Slot> slots;
};

std::vector<DataRank> data_ranks(const RunLog& run, int step);

/// The indices of those of its first step.
std::vector<size_t> all_shares(const RunLog& run);

/// The rank of a pipeline's first stage that feeds `rank`; outside a pipeline, `rank` itself.
int first_stage_of(const RunLog& run, int step, int rank);

/// The sources that have the use of `source` on its rank, in all steps. It is one of them.
Entries history_of(const RunLog& run, const Entry& source);

/// The digests of the entries' tensors, joined.
std::string digests_of(const Entries& entries);

/// Whether it is a DataLoader's batch, of which its rank's passes take only some rows.
bool is_taken_in_part(const RunLog& run, const Entry& source);

}  // namespace rankwise::check
