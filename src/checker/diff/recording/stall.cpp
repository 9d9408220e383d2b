#include "checker/diff/recording/stall.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <set>

#include "checker/align/locate.h"
#include "checker/diff/recording/update.h"

namespace rankwise::recording {
namespace {

/// One for each weight that the reference moves and that one of `stalled` holds.
Judgements not_updated(const Pairing& pairing, int step, const std::set<int>& stalled,
                       const std::string& reason) {
  Judgements judgements;
  for (const Weight& weight : pairing.weights) {
    std::set<int> ranks;
    for (const Holding& holding : weight.holdings) {
      if (stalled.contains(holding.initial->rank)) ranks.insert(holding.initial->rank);
    }
    if (ranks.empty() || moves_in(pairing.reference, weight, step) != true) continue;
    judgements.push_back(failure({step, Kind::Update, weight.name()}, Cause::NotUpdated,
                                 "did not happen; " + reason, {ranks.begin(), ranks.end()}));
  }
  return judgements;
}

bool is_in_batch(const Pairing& pairing, const Entry& input, int step) {
  if (element_count(input.shape) == 0) return false;
  const TensorView local = pairing.candidate.values(input);
  return std::ranges::any_of(pairing.reference.all(Role::Input, step), [&](const Entry* whole) {
    return whole->dtype == input.dtype && whole->shape.size() == input.shape.size() &&
           element_count(whole->shape) > 0 &&
           locate(local, pairing.reference.values(*whole), {.reorders = true});
  });
}

std::set<int> ranks_in_next_batch(const Pairing& pairing, int step) {
  std::set<int> began;
  std::set<int> went_on;
  for (const Entry* input : pairing.candidate.all(Role::Input, step)) {
    const bool is_now = is_in_batch(pairing, *input, step);
    const bool is_next = is_in_batch(pairing, *input, step + 1);
    if (is_now && !is_next) began.insert(input->rank);
    if (is_next && !is_now && began.contains(input->rank)) went_on.insert(input->rank);
  }
  return went_on;
}

bool is_stepped(const Entry* gradient) { return gradient->optimizer.has_value(); }

/// The first from `step` on in which one of the run's optimizers takes `weight`, or 0.
int next_update(const Run& run, int step, const auto& gradients_in) {
  for (int at = step; at <= run.steps(); ++at) {
    if (std::ranges::any_of(gradients_in(at), is_stepped)) return at;
  }
  return 0;
}

}  // namespace

std::string doubt_from_shifted_update(const Pairing& pairing, int step) {
  for (const Weight& weight : pairing.weights) {
    const auto wanted = [&](int at) {
      return pairing.reference.all(Role::Gradient, at, 0, weight.name());
    };
    const auto held = [&](int at) {
      Entries all;
      for (const auto& [initial, shard] : weight.holdings) {
        std::ranges::copy(pairing.candidate.all(Role::Gradient, at, initial->rank, initial->name),
                          std::back_inserter(all));
      }
      return all;
    };
    const int theirs = next_update(pairing.reference, step, wanted);
    const int ours = next_update(pairing.candidate, step, held);
    if (std::min(ours, theirs) != step || ours == theirs) continue;
    const Assembly taken = assemble(pairing.candidate, weight, Role::Gradient, ours, "", true);
    if (taken.is_misshapen) continue;
    const TensorView expected = pairing.reference.values(*wanted(theirs).back());
    const Rule rule{
        .allowed = std::sqrt(unit_roundoff(pairing.allowances.precision())) * norm_of(expected),
        .identical_replicas = false};
    if (rule.allowed == 0 || !judge({}, taken.tensor, expected, rule).passed()) continue;
    return fmt::format(
        "step {}: {} gets the update that the reference gives it in step {}, as when ranks train "
        "other models side by side, so the steps cannot be paired. Let both runs make all passes "
        "first, and then step all optimizers",
        ours, weight.name(), theirs);
  }
  return "";
}

Judgements judge_stall(const Pairing& pairing, int step) {
  const Run& candidate = pairing.candidate;
  if (!has_optimizer(pairing.reference, step)) return {};
  std::set<int> stalled;
  for (const Entry* initial : candidate.all(Role::Weight, 0)) stalled.insert(initial->rank);
  for (const Entry* updated : candidate.all(Role::Weight, step)) stalled.erase(updated->rank);
  if (has_optimizer(candidate, step)) {
    return not_updated(pairing, step, stalled, "only the other ranks' optimizers stepped");
  }
  if (!has_optimizer(candidate, step - 1) || candidate.all(Role::Loss, step).empty()) return {};
  return not_updated(pairing, step, stalled,
                     "the candidate ran backward, but no optimizer stepped again");
}

Judgements judge_overrun(const Pairing& pairing, int step) {
  return not_updated(pairing, step, ranks_in_next_batch(pairing, step),
                     "the next batch came before any optimizer step");
}

}  // namespace rankwise::recording
