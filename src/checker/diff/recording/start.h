#pragma once

#include "checker/diff/recording/pairing.h"

namespace rankwise::recording {

/// Judges the initial weights and the optimizer's initial state, and says what could not be
/// aligned. Returns the weights that can be followed through the steps.
struct Start {
  std::vector<Weight> weights;
  bool has_strangers = false;
};
Start judge_start(const Run& reference, const Run& candidate, const Alignment& alignment,
                  const NameRules& rules, Checker& checker);

}  // namespace rankwise::recording
