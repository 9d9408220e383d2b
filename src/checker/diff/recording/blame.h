#pragma once

#include <string>

#include "checker/diff/recording/forward.h"

namespace rankwise::recording {

struct StepOutcome {
  /// In execution order, without the differences that are no fault.
  Judgements judgements;
  /// Why the step's differences prove nothing, if they do not. Later steps then prove nothing too.
  std::string doubt;
  /// Tensors of forward that differ although what follows from them is right.
  std::vector<std::string> unaligned;
};

/// Decides which of a step's differences are faults, and where they begin.
StepOutcome assign_blame(Forward forward, Judgements gradients, bool has_strangers,
                         bool is_uncalibrated);

}  // namespace rankwise::recording
