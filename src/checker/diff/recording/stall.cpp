#include "checker/diff/recording/stall.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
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

bool is_stepped(const Entry* gradient) { return gradient != nullptr && gradient->optimizer; }

/// The gradient with which the reference next steps `weight`, unless it does so in `step`.
const Entry* later_gradient(const Run& reference, const Weight& weight, int step) {
  for (int at = step; at <= reference.steps(); ++at) {
    const Entry* gradient = reference.find(Role::Gradient, at, 0, weight.name());
    if (is_stepped(gradient)) return at > step ? gradient : nullptr;
  }
  return nullptr;
}

}  // namespace

std::string doubt_from_early_update(const Pairing& pairing, int step) {
  for (const Weight& weight : pairing.weights) {
    const Entry* later = later_gradient(pairing.reference, weight, step);
    if (later == nullptr) continue;
    const Assembly held = assemble(pairing.candidate, weight, Role::Gradient, step, "", true);
    if (held.is_misshapen || std::ranges::none_of(held.entries, is_stepped)) continue;
    const TensorView expected = pairing.reference.values(*later);
    const Rule rule{
        .allowed = std::sqrt(unit_roundoff(pairing.allowances.precision())) * norm_of(expected),
        .identical_replicas = false};
    if (rule.allowed == 0 || !judge({}, held.tensor, expected, rule).passed()) continue;
    return fmt::format(
        "step {}: {} gets the update that the reference gives it in step {}, as when ranks train "
        "other models side by side, so the steps cannot be paired. Let the reference run all "
        "passes first, and then step all optimizers",
        step, weight.name(), later->step);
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
