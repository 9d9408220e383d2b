#include "diff/recording/stall.h"

#include <algorithm>
#include <set>

#include "diff/recording/locate.h"
#include "diff/recording/update.h"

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

std::set<int> ranks_with(const Run& run, Role role, int step) {
  std::set<int> ranks;
  for (const Entry* entry : run.all(role, step)) ranks.insert(entry->rank);
  return ranks;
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

}  // namespace

Judgements judge_stall(const Pairing& pairing, int step) {
  const Run& candidate = pairing.candidate;
  if (!has_optimizer(candidate, step - 1) || !has_optimizer(pairing.reference, step) ||
      candidate.all(Role::Loss, step).empty() || !candidate.all(Role::Weight, step).empty()) {
    return {};
  }
  return not_updated(pairing, step, ranks_with(candidate, Role::Weight, 0),
                     "the candidate ran backward, but no optimizer stepped again");
}

Judgements judge_overrun(const Pairing& pairing, int step) {
  const Run& candidate = pairing.candidate;
  if (const std::set<int> ranks = ranks_in_next_batch(pairing, step); !ranks.empty()) {
    return not_updated(pairing, step, ranks, "the next batch came before any optimizer step");
  }
  if (!has_optimizer(candidate, step)) return {};
  std::set<int> ranks = ranks_with(candidate, Role::Weight, 0);
  for (const int rank : ranks_with(candidate, Role::Weight, step)) ranks.erase(rank);
  return not_updated(pairing, step, ranks, "only the other ranks' optimizers stepped");
}

}  // namespace rankwise::recording
