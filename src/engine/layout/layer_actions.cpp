#include "engine/layout/layer_actions.h"

#include <algorithm>

namespace rankwise {
namespace {

Action with_verb(Action action, Verb verb) {
  action.verb = verb;
  return action;
}

bool reads_weights(const Action& action) {
  return action.verb == Verb::Compute && action.pass != Pass::Weights;
}

std::vector<Action> with_gathers(const std::vector<Action>& actions) {
  std::vector<Action> longer;
  auto next = actions.begin();
  const auto gather_next = [&] {
    next = std::find_if(next, actions.end(), reads_weights);
    if (next != actions.end()) longer.push_back(with_verb(*next++, Verb::Gather));
  };
  gather_next();
  bool was_recomputed = false;
  for (const Action& action : actions) {
    const bool recomputes = action.verb == Verb::Recompute;
    if (recomputes || (reads_weights(action) && !was_recomputed)) gather_next();
    longer.push_back(action);
    if (reads_weights(action)) longer.push_back(with_verb(action, Verb::Release));
    was_recomputed = recomputes;
  }
  return longer;
}

}  // namespace

std::vector<Action> by_layer(const std::vector<Action>& actions, const Layout& layout,
                             const StageOutline& stage) {
  std::vector<Action> steps;
  for (Action action : actions) {
    if (action.verb != Verb::Compute) {
      steps.push_back(action);
      continue;
    }
    const int count = stage.layer_counts[action.chunk];
    // Every schedule takes a chunk's microbatches in order.
    const bool is_last = action.microbatch == layout.microbatch_count() - 1;
    const bool reduces = action.pass == weights_pass(layout) &&
                         (zero_stage(layout) >= 2 || (stage.reduces_in_backward && is_last));
    for (int i = 0; i < count; ++i) {
      action.layer = action.pass == Pass::Forward ? i : count - 1 - i;
      const bool has_loss = stage.has_loss && action.chunk == layout.chunks - 1 && i == 0;
      if (layout.recompute && action.pass == Pass::Backward && !has_loss) {
        steps.push_back(with_verb(action, Verb::Recompute));
      }
      steps.push_back(action);
      if (reduces) steps.push_back(with_verb(action, Verb::Reduce));
    }
  }
  return zero_stage(layout) == 3 ? with_gathers(steps) : steps;
}

}  // namespace rankwise
