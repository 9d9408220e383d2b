#pragma once

#include <cstdint>

#include "rankwise/engine.h"

namespace rankwise {

/// Throws unless every value is in its range.
void check_options(const OptimizerOptions& options);

// The values for the update that follows `updates` earlier ones.
double learning_rate(const OptimizerOptions& options, int64_t updates);
double beta2(const OptimizerOptions& options, int64_t updates);

/// The state of dynamic loss scaling.
struct LossScale {
  float value = 1;
  int clean_steps = 0;
  int overflows = 0;

  void update(const LossScaling& rules, bool overflowed);
};

}  // namespace rankwise
