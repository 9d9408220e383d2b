#pragma once

#include <vector>

#include "engine/layout/schedule.h"

namespace rankwise {

/// What `by_layer` must know of a stage.
struct StageOutline {
  /// Of each chunk.
  std::vector<int> layer_counts;
  /// Whether its last layer yields the loss. That one's backward comes at once, so it is never
  /// recomputed.
  bool has_loss = false;
  /// Whether gradients that are not sharded are reduced when their last pass is done.
  bool reduces_in_backward = false;
};

/// ZeRO's stage, or 0 if there are no ranks to shard over.
inline int zero_stage(const Layout& layout) { return layout.zero_size() > 1 ? layout.zero : 0; }

/// Replaces each pass of one stage by a `Compute` for each layer, with all that goes around it. A
/// layer's weights are gathered while the layer before it computes.
std::vector<Action> by_layer(const std::vector<Action>& actions, const Layout& layout,
                             const StageOutline& stage);

}  // namespace rankwise
