#pragma once

#include <set>
#include <string>

#include "checker/check/run_log.h"

// What a source's other uses show: whether it is data, or part of the program.
namespace rankwise::check {

/// The digests of the loss's operands that are the same on all ranks and in all steps.
std::set<std::string> constants_of(const RunLog& run);

/// On its own rank, as that rank's part of a fixed mask.
bool never_changes(const RunLog& run, const Entry& source);

/// At its first use, since a step's later microbatches come after what the earlier ones logged.
bool is_derived(const RunLog& run, const Entry& source);

bool has_derived(const RunLog& run);

/// A slice of a tensor that serves other steps too.
bool is_from_a_table(const RunLog& run, const Entry& source);

/// As the weights that labels look up, where each batch's classes are counted. That is program.
bool is_from_a_changing_table(const RunLog& run, const Entry& source);

/// Whether one run takes a draw for a source, as it is as long as that run's batch, where the other
/// takes what is computed from it.
bool has_rows_by_chance(const RunLog& run, const Entry& theirs, const RunLog& probe,
                        const Entry& own);

}  // namespace rankwise::check
