#pragma once

#include <optional>

#include "checker/check/comparison.h"

namespace rankwise::check {

/// What the modules' outputs for a few sampled rows say about a step's forward pass.
struct Forward {
  /// Whether the model's own output was compared, and is right.
  bool is_right = false;
  /// The first wrong output, if the pass does not recover from it.
  std::optional<Judgement> first_wrong;
  /// Whether that comes before any random draw that was not followed for sure.
  bool is_before_guesses = false;
  /// Whether it sums over positions, padded ones among them.
  bool may_read_padding = false;
};

Forward judge_forward(const RunComparison& runs, int step);

}  // namespace rankwise::check
