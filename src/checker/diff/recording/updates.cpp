#include "checker/diff/recording/updates.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>

#include "checker/diff/recording/other_state.h"
#include "checker/diff/recording/update_settings.h"
#include "checker/diff/recording/update_values.h"
#include "checker/judge/sentinels.h"
#include "checker/judge/tiling.h"
#include "common/base/text.h"
#include "common/sharding/shares.h"

namespace rankwise::recording {
namespace {

/// Whether the candidate trains what the reference leaves alone. A warm-up may hide the update.
bool is_thawed(const Pairing& pairing, const Weight& weight, int step, const Update& ours) {
  if (ours.settings == nullptr || moves_in(pairing.reference, weight, step) != false) return false;
  const Entries& gradients = pairing.reference.all(Role::Gradient, step);
  const bool may_be_stepped_otherwise =
      pairing.reference.find(Role::Gradient, step, 0, weight.name()) != nullptr &&
      std::ranges::any_of(gradients, is_loose);
  const auto rate = ours.settings->numbers.find("lr");
  return has_optimizer(pairing.reference, step) && !may_be_stepped_otherwise &&
         rate != ours.settings->numbers.end() && rate->second != 0 &&
         !assemble(pairing.candidate, weight, Role::Gradient, step, "", true).is_zero();
}

UpdateOutcome judge_update(const Pairing& pairing, const Weight& weight, const Entry& entry) {
  const Subject subject{entry.step, Kind::Update, weight.name()};
  const Weight itself{weight.reference, {{weight.reference, whole_shard(entry.shape)}}};
  Update theirs = update_in(pairing.reference, itself, entry.step);
  Update ours = update_in(pairing.candidate, weight, entry.step);
  if (!ours.before.contains("") || !ours.after.contains("") || !theirs.before.contains("") ||
      !theirs.after.contains("") || ours.is_misshapen) {
    pairing.checker.inconclusive(fmt::format(
        "some updates were not checked, as the candidate did not record them in step {}",
        entry.step));
    return {};
  }
  const Tiling after(ours.after.at(""));
  const Tiling reference(theirs.after.at(""));
  pairing.allowances.note_drift(entry, compare(after, reference).distance());
  if (pairing.has_strangers && ours.settings == nullptr && theirs.settings != nullptr) return {};

  if (theirs.settings != nullptr) {
    theirs.due = *theirs.settings;
    ours.due = due_settings(pairing, weight, entry.step, ours.settings, *theirs.settings);
  }
  UpdateOutcome outcome = judge_values(pairing, entry, ours, theirs);
  if (root_of(outcome.judgements) != nullptr) return outcome;
  list_if_behind_sentinels(pairing.checker, pairing.reference.bare(weight.name()),
                           ours.after.at(""), pairing.reference.values(entry), std::nullopt);
  if (theirs.settings != nullptr) {
    if (auto misset = judge_settings(pairing, subject, weight, ours, *theirs.settings))
      return {{std::move(*misset)}};
  } else if (is_thawed(pairing, weight, entry.step, ours)) {
    return {{failure(
        subject, Cause::Unknown,
        "is made by an optimizer, though the reference makes none; it is still too small to show",
        ranks_of(ours.steppers))}};
  }
  std::ranges::move(judge_other_state(pairing, weight, entry.step, outcome.judgements),
                    std::back_inserter(outcome.judgements));
  return outcome;
}

}  // namespace

Judgements judge_updates(const Pairing& pairing, int step) {
  Judgements judgements;
  std::vector<std::string> doubts;
  for (const Weight& weight : pairing.weights) {
    const Entry* entry = pairing.reference.find(Role::Weight, step, 0, weight.name());
    if (entry == nullptr || element_count(entry->shape) == 0) continue;
    UpdateOutcome outcome = judge_update(pairing, weight, *entry);
    std::ranges::move(outcome.judgements, std::back_inserter(judgements));
    if (!outcome.doubt.empty()) doubts.push_back(weight.name() + " " + outcome.doubt);
  }
  if (!doubts.empty()) {
    const int64_t others = std::ssize(doubts) - 1;
    pairing.checker.inconclusive(
        fmt::format("step {}: the update of {}{}", step, doubts.front(),
                    others > 0 ? fmt::format(" ({} in doubt too)", counted(others, "other")) : ""));
  }
  return judgements;
}

bool is_idle(const Pairing& pairing, const Weight& weight, int step) {
  const auto is_held = [&](const Run& run, const Entry& initial) {
    const Entry* gradient = run.find(Role::Gradient, step, initial.rank, initial.name);
    return gradient != nullptr && gradient->optimizer.has_value();
  };
  return !is_held(pairing.reference, *weight.reference) &&
         std::ranges::none_of(weight.holdings,
                              [&](const Holding& holding) {
                                return is_held(pairing.candidate, *holding.initial);
                              }) &&
         has_optimizer(pairing.reference, step) &&
         moves_in(pairing.reference, weight, step) == false;
}

}  // namespace rankwise::recording
