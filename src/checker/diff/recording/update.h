#pragma once

#include <optional>

#include "checker/diff/recording/replay.h"
#include "checker/diff/recording/weights.h"

namespace rankwise::recording {

/// What one run had of one weight around one step.
struct Update {
  Slots<ShardedTensor> before;
  Slots<ShardedTensor> after;
  ShardedTensor gradient;
  const OptimizerSettings* settings = nullptr;
  /// The reference's, with this run's numbers where they differ only by rounding.
  std::optional<OptimizerSettings> due;
  /// The gradient on each rank that steps it.
  Entries steppers;
  bool is_misshapen = false;
};

Update update_in(const Run& run, const Weight& weight, int step);

bool has_optimizer(const Run& run, int step);

/// Nothing if that was not recorded.
std::optional<bool> moves_in(const Run& reference, const Weight& weight, int step);

}  // namespace rankwise::recording
