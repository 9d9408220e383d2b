#pragma once

#include <vector>

#include "rankwise/layout.h"

namespace rankwise {

/// `Backward` also finds the weights' gradients, unless the schedule has `Weights` passes for that.
enum class Pass { Forward, Backward, Weights };

enum class Verb {
  /// What a stage does with a pass: receive its input, compute it, or send its output on.
  Receive,
  Compute,
  Send,
  /// What it does for one layer: start to gather its weights, and free them again;
  Gather,
  Release,
  /// repeat its forward pass; or start to reduce its gradients.
  Recompute,
  Reduce,
};

struct Action {
  Verb verb = Verb::Compute;
  Pass pass = Pass::Forward;
  /// Chunk c of stage s is part c * stages + s of the model.
  int chunk = 0;
  int microbatch = 0;
  /// Within the chunk, once `by_layer` has spelled the passes out.
  int layer = 0;

  bool operator==(const Action&) const = default;
};

/// A list of actions for each stage.
using Orders = std::vector<std::vector<Action>>;

/// The passes of a training step, without transfers.
Orders training_orders(const Layout& layout);
Orders evaluation_orders(const Layout& layout);

struct Timeline {
  /// When each action starts, as `[stage][index]`.
  std::vector<std::vector<int>> starts;
  int length = 0;
  /// The share of all stages' time that is idle.
  double bubble = 0;
  /// For each stage, the most forward passes that await their last pass at once.
  std::vector<int> peak_activations;
};

/// "F", "B" or "W".
inline char letter_of(Pass pass) { return "FBW"[static_cast<int>(pass)]; }

/// The pass that finds the gradients of the weights.
inline Pass weights_pass(const Layout& layout) {
  return layout.schedule == Schedule::ZeroBubble ? Pass::Weights : Pass::Backward;
}

/// In matrix products for each weight: one forward, and one each for the gradients of inputs and
/// of weights.
int duration_of(Pass pass, const Layout& layout);

/// Plays `passes` with transfers that take no time. Throws if they deadlock.
Timeline simulate(const Orders& passes, const Layout& layout);

/// Adds the sends and receives. Both ends of each take the same place in one global order, so the
/// result cannot deadlock or cross messages even if sends block and tags are ignored.
Orders with_transfers(const Orders& passes, const Layout& layout);

}  // namespace rankwise
