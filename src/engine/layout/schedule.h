#pragma once

#include <vector>

#include "rankwise/layout.h"

namespace rankwise {

enum class Pass { Forward, Backward };

/// What a stage does with a pass: receive its input, compute it, or send its output on.
enum class Verb { Receive, Compute, Send };

struct Action {
  Verb verb = Verb::Compute;
  Pass pass = Pass::Forward;
  /// Chunk c of stage s is part c * stages + s of the model.
  int chunk = 0;
  int microbatch = 0;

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
  /// For each stage, the most forward passes that await their backward at once.
  std::vector<int> peak_activations;
};

constexpr int duration_of(Pass pass) { return pass == Pass::Forward ? 1 : 2; }

/// Plays `passes` with transfers that take no time. Throws if they deadlock.
Timeline simulate(const Orders& passes, int chunks);

/// Adds the sends and receives. Both ends of each take the same place in one global order, so the
/// result cannot deadlock or cross messages even if sends block and tags are ignored.
Orders with_transfers(const Orders& passes, int chunks);

}  // namespace rankwise
