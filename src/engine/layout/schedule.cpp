#include "engine/layout/schedule.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <tuple>

#include "common/base/fail.h"

namespace rankwise {
namespace {

/// How many forward passes a stage runs before it starts to alternate.
int warm_up(const Layout& layout, int stage) {
  const int passes = layout.microbatch_count() * layout.chunks;
  const int later_stages = layout.pp - 1 - stage;
  if (layout.schedule == Schedule::GPipe) return passes;
  if (layout.chunks == 1) return std::min(later_stages, passes);
  if (layout.microbatch_count() == layout.pp && layout.schedule == Schedule::OneFOneB)
    return passes;
  return std::min(2 * later_stages + (layout.chunks - 1) * layout.pp, passes);
}

/// Microbatches go through the chunks in rounds: of one a stage in 1F1B, and of all in GPipe.
Action nth_pass(const Layout& layout, Pass pass, int n) {
  const int round = layout.schedule == Schedule::GPipe ? layout.microbatch_count() : layout.pp;
  const int chunk = n / round % layout.chunks;
  return {.pass = pass,
          .chunk = pass == Pass::Forward ? chunk : layout.chunks - 1 - chunk,
          .microbatch = n / (round * layout.chunks) * round + n % round};
}

int direction_of(Pass pass) { return pass == Pass::Forward ? 1 : -1; }

/// When each pass ends; 0 until it has run.
class FinishTimes {
 public:
  FinishTimes(const Orders& passes, int chunks) : parts_(static_cast<int>(passes.size()) * chunks) {
    int microbatches = 0;
    for (const auto& order : passes) {
      for (const Action& action : order) {
        microbatches = std::max(microbatches, action.microbatch + 1);
      }
    }
    times_.resize(static_cast<size_t>(parts_) * microbatches * 3);
  }

  int& at(Pass pass, int part, int microbatch) {
    return times_[(microbatch * parts_ + part) * 3 + static_cast<int>(pass)];
  }

  /// When the input of a pass is there, or -1 if it is not yet.
  int ready(Pass pass, int part, int microbatch) {
    if (pass == Pass::Weights) return at(Pass::Backward, part, microbatch);
    const int source = part - direction_of(pass);
    if (source < 0) return 0;
    const int time =
        source == parts_ ? at(Pass::Forward, part, microbatch) : at(pass, source, microbatch);
    return time > 0 ? time : -1;
  }

 private:
  int parts_;
  std::vector<int> times_;
};

int peak_activations(const std::vector<Action>& order, const Layout& layout) {
  int live = 0;
  int peak = 0;
  for (const Action& action : order) {
    live += (action.pass == Pass::Forward) - (action.pass == weights_pass(layout));
    peak = std::max(peak, live);
  }
  return peak;
}

/// ZB-H1 (Qi et al., arXiv 2401.10241): a stage puts off as many weight passes as there are stages
/// before it. Those get its gradients sooner, and it has work left while they finish.
std::vector<Action> with_weights_put_off(const std::vector<Action>& order, size_t most) {
  std::vector<Action> longer;
  std::deque<Action> put_off;
  for (const Action& action : order) {
    longer.push_back(action);
    if (action.pass != Pass::Backward) continue;
    put_off.push_back({Verb::Compute, Pass::Weights, action.chunk, action.microbatch});
    if (put_off.size() <= most) continue;
    longer.push_back(put_off.front());
    put_off.pop_front();
  }
  longer.insert(longer.end(), put_off.begin(), put_off.end());
  return longer;
}

}  // namespace

int duration_of(Pass pass, const Layout& layout) {
  if (pass != Pass::Backward) return 1;
  return 1 + (weights_pass(layout) == pass) + layout.recompute;
}

Orders training_orders(const Layout& layout) {
  const int passes = layout.microbatch_count() * layout.chunks;
  Orders orders(layout.pp);
  for (int stage = 0; stage < layout.pp; ++stage) {
    const int lead = warm_up(layout, stage);
    for (int n = 0; n < passes + lead; ++n) {
      if (n < passes) orders[stage].push_back(nth_pass(layout, Pass::Forward, n));
      if (n >= lead) orders[stage].push_back(nth_pass(layout, Pass::Backward, n - lead));
    }
    if (layout.schedule == Schedule::ZeroBubble) {
      orders[stage] = with_weights_put_off(orders[stage], stage);
    }
  }
  return orders;
}

Orders evaluation_orders(const Layout& layout) {
  Orders orders = training_orders(layout);
  for (auto& order : orders) {
    std::erase_if(order, [](const Action& action) { return action.pass != Pass::Forward; });
  }
  return orders;
}

Timeline simulate(const Orders& passes, const Layout& layout) {
  const int stages = static_cast<int>(passes.size());
  Timeline timeline{.starts = std::vector<std::vector<int>>(stages)};
  FinishTimes finish(passes, layout.chunks);
  std::vector<int> clock(stages);
  int64_t busy = 0;

  std::vector<int> woken(stages);
  std::iota(woken.begin(), woken.end(), 0);
  while (!woken.empty()) {
    const int stage = woken.back();
    woken.pop_back();
    auto& starts = timeline.starts[stage];
    while (starts.size() < passes[stage].size()) {
      const Action& next = passes[stage][starts.size()];
      const int part = next.chunk * stages + stage;
      const int ready = finish.ready(next.pass, part, next.microbatch);
      if (ready < 0) break;
      starts.push_back(std::max(ready, clock[stage]));
      clock[stage] = starts.back() + duration_of(next.pass, layout);
      finish.at(next.pass, part, next.microbatch) = clock[stage];
      busy += duration_of(next.pass, layout);
      woken.push_back((stage + stages + direction_of(next.pass)) % stages);
    }
  }

  for (int stage = 0; stage < stages; ++stage) {
    if (const size_t done = timeline.starts[stage].size(); done < passes[stage].size()) {
      fail("the schedule deadlocks: stage {} waits for ever for microbatch {} of chunk {}", stage,
           passes[stage][done].microbatch, passes[stage][done].chunk);
    }
    timeline.peak_activations.push_back(peak_activations(passes[stage], layout));
  }
  timeline.length = std::ranges::max(clock);
  timeline.bubble = 1 - static_cast<double>(busy) / timeline.length / stages;
  return timeline;
}

Orders with_transfers(const Orders& passes, const Layout& layout) {
  const int stages = static_cast<int>(passes.size());
  if (stages == 1) return passes;
  const Timeline timeline = simulate(passes, layout);

  // The global order is by time, then transfers before passes, then by sender.
  using Place = std::tuple<int, bool, int>;
  std::vector<std::vector<std::pair<Place, Action>>> placed(stages);
  for (int stage = 0; stage < stages; ++stage) {
    for (size_t i = 0; i < passes[stage].size(); ++i) {
      const Action& pass = passes[stage][i];
      const int start = timeline.starts[stage][i];
      placed[stage].emplace_back(Place{start, true, stage}, pass);
      const int next = pass.chunk * stages + stage + direction_of(pass.pass);
      if (pass.pass == Pass::Weights || next < 0 || next == stages * layout.chunks) continue;
      const Place transfer{start + duration_of(pass.pass, layout), false, stage};
      placed[stage].emplace_back(transfer,
                                 Action{Verb::Send, pass.pass, pass.chunk, pass.microbatch});
      placed[next % stages].emplace_back(
          transfer, Action{Verb::Receive, pass.pass, next / stages, pass.microbatch});
    }
  }
  Orders orders(stages);
  for (int stage = 0; stage < stages; ++stage) {
    std::ranges::sort(placed[stage], {}, &std::pair<Place, Action>::first);
    for (const auto& entry : placed[stage]) orders[stage].push_back(entry.second);
  }
  return orders;
}

}  // namespace rankwise
