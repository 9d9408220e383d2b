#pragma once

#include <functional>
#include <vector>

#include "engine/layout/schedule.h"
#include "engine/parallel/microbatch.h"
#include "rankwise/engine.h"

namespace rankwise {

/// One stage's share of a model.
struct Stage {
  const Model& model;
  const std::vector<std::vector<Layer>>& chunks;
  const Hooks& hooks;
  /// Called after each backward pass, before its hook.
  std::function<void()> take_gradients;
};

/// Runs any list of actions on one batch, and returns the sum of the losses that arose here.
/// Backward starts from `loss_weight` times each of them.
double run_actions(const std::vector<Action>& actions, const Stage& stage, const BatchState& batch,
                   double loss_weight);

}  // namespace rankwise
