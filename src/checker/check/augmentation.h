#pragma once

#include "checker/check/run_log.h"

// Two runs that read the same examples may still draw other changes to them.
namespace rankwise::check {

/// The sources of one run's step.
struct StepSources {
  const RunLog& run;
  Entries sources;
};

/// Whether sources that may be drawn have rows of one shape, with their values in other places, as
/// after a flip. A checksum of the values alone does not show that.
bool have_turned_rows(const StepSources& theirs, const StepSources& own);

enum class Augmentation { None, Possible, Seen };

/// Whether draws explain why batches differ that were the same in the first step.
Augmentation late_augmentation(const StepSources& theirs, const StepSources& own);

}  // namespace rankwise::check
