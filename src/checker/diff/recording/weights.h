#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checker/align/declared.h"
#include "checker/diff/recording/run.h"
#include "common/sharding/sharded_tensor.h"

namespace rankwise::recording {

/// One of the candidate's weights, and the part of the reference's that it is.
struct Holding {
  const Entry* initial = nullptr;
  Shard shard;
};

/// One of the reference's weights, and what the candidate has of it.
struct Weight {
  const Entry* reference = nullptr;
  std::vector<Holding> holdings;
  /// The candidate's weights that have its name, but that could not be placed in it.
  Entries strays;
  /// The copies that their ranks neither run nor update, and which are left out of `holdings`.
  Entries idle;

  const std::string& name() const { return reference->name; }
};

/// The placements are found once, from the initial values, and hold for the gradients, the
/// optimizer's state and the later values. So no later difference can be taken for a placement.
struct Alignment {
  /// In the reference's order.
  std::vector<Weight> weights;
  /// The candidate's weights that are none of these.
  Entries unknown;
};

Alignment align_weights(const Run& reference, const Run& candidate, const Declarations& declared);

/// What the candidate's ranks have of `weight` in one role: itself, its gradient or its state.
struct Assembly {
  ShardedTensor tensor;
  Entries entries;
  /// Some rank has it in a shape that its weight's placement does not explain.
  bool is_misshapen = false;

  /// Also if no rank has it.
  bool is_zero() const;
};

/// `deepest` takes a gradient only from the ranks whose innermost optimizer steps it.
Assembly assemble(const Run& candidate, const Weight& weight, Role role, int step,
                  const std::string& slot = "", bool deepest = false);

}  // namespace rankwise::recording
