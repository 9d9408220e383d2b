#pragma once

#include <vector>

#include "engine/layout/schedule.h"
#include "engine/parallel/gradients.h"
#include "engine/parallel/microbatch.h"
#include "engine/parallel/weights.h"
#include "rankwise/engine.h"

namespace rankwise {

/// One stage's share of a model.
struct Stage {
  const Model& model;
  const std::vector<Chunk>& chunks;
  const EngineOptions& options;
  Weights& weights;
  Gradients& gradients;
};

/// Runs any list that `by_layer` has made on one batch, and returns the sum of all ranks' losses.
/// Backward starts from `loss_weight` times each of them.
double run_actions(const std::vector<Action>& actions, const Stage& stage, const BatchState& batch,
                   double loss_weight);

}  // namespace rankwise
