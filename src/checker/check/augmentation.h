#pragma once

#include <set>

#include "checker/check/run_log.h"

// Two runs that read the same examples may still draw other changes to them.
namespace rankwise::check {

/// The sources of one run's step.
struct StepSources {
  const RunLog& run;
  Entries sources;
};

/// The digests of those that went into the sources.
std::set<int64_t> draws_behind(const Entries& sources);

/// For its step, rather than once for a table.
bool is_drawn_anew(const RunLog& run, const Entry& source);

/// Whether the runs' own draws may have put the same values in other places, as a flip or a mask
/// does. A checksum of the values alone does not show that.
bool are_drawn_apart(const StepSources& theirs, const StepSources& own);

enum class Augmentation { None, Possible, Seen };

/// Whether draws explain why batches differ that were the same in the first step.
Augmentation late_augmentation(const StepSources& theirs, const StepSources& own);

/// Whether every rank had drawn what the reference had, when they began.
bool have_drawn_alike(const RunLog& candidate, const RunLog& probe);

bool may_have_drawn_in_loader(const Entry* source);

}  // namespace rankwise::check
