#include "diff/recording/updates.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>

#include "check/tiling.h"
#include "diff/recording/replay.h"
#include "layout/shares.h"

namespace rankwise::recording {
namespace {

/// What one run had of one weight around one step.
struct Update {
  Slots<ShardedTensor> before;
  Slots<ShardedTensor> after;
  ShardedTensor gradient;
  const OptimizerSettings* settings = nullptr;
  bool is_misshapen = false;
};

Update update_in(const Run& run, const Weight& weight, int step) {
  Update update;
  const auto collect = [&](Slots<ShardedTensor>& slots, Role role, int at,
                           const std::string& slot) {
    Assembly held = assemble(run, weight, role, at, slot);
    update.is_misshapen |= held.is_misshapen;
    if (!held.entries.empty()) slots[slot] = std::move(held.tensor);
  };
  for (const auto& [slots, at] : {std::pair(&update.before, step - 1), {&update.after, step}}) {
    collect(*slots, Role::Weight, at, "");
    for (const char* slot : {"momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"}) {
      collect(*slots, Role::State, at, slot);
    }
  }
  Assembly gradient = assemble(run, weight, Role::Gradient, step, "", true);
  update.is_misshapen |= gradient.is_misshapen;
  update.gradient = std::move(gradient.tensor);
  if (!gradient.entries.empty() && gradient.entries[0]->optimizer) {
    update.settings = &*gradient.entries[0]->optimizer;
  }
  return update;
}

/// "; lr is 0.02, and 0.01 in the reference"
std::string differences(const OptimizerSettings* ours, const OptimizerSettings* theirs) {
  if (ours == nullptr || theirs == nullptr) {
    return ours == theirs
               ? ""
               : fmt::format("; no optimizer steps it in the {}", ours ? "reference" : "candidate");
  }
  const auto difference = [](std::string_view key, const auto& a, const auto& b) {
    return fmt::format("; {} is {}, and {} in the reference", key, a, b);
  };
  if (ours->algorithm != theirs->algorithm) {
    return difference("the optimizer", ours->algorithm, theirs->algorithm);
  }
  std::string text;
  for (const char* key : {"lr", "weight_decay", "momentum", "dampening", "nesterov", "beta1",
                          "beta2", "eps", "amsgrad", "maximize", "step"}) {
    const auto a = ours->numbers.find(key);
    const auto b = theirs->numbers.find(key);
    if (a != ours->numbers.end() && b != theirs->numbers.end() && a->second != b->second) {
      text +=
          difference(a->first == "step" ? "the count of steps taken" : key, a->second, b->second);
    }
  }
  return text;
}

/// `settings` is null for a weight that the reference does not step.
Judgements judge_by_replay(const Subject& subject, const Update& update,
                           const OptimizerSettings* settings, const std::vector<Degree>& degrees) {
  const Slots<Replayed> replayed =
      settings ? replay(*settings, update.before, update.gradient)
               : Slots<Replayed>{{"", {Tiling(update.before.at("")).read_all()}}};
  Judgements judgements;
  for (const auto& [slot, expected] : replayed) {
    const auto after = update.after.find(slot);
    if (after == update.after.end()) continue;
    Rule rule{.degrees = degrees};
    if (update.before.contains(slot)) rule.before = Tiling(update.before.at(slot)).read_all();
    const TensorView* before = rule.before ? &*rule.before : nullptr;
    if (settings != nullptr) {
      rule.allowed =
          expected.slack + replay_allowance(expected.values, before, after->second.dtype);
    }
    const Subject state{subject.step, Kind::State, child_of(subject.name, slot)};
    judgements.push_back(
        judge(slot.empty() ? subject : state, after->second, expected.values, rule));
  }
  return judgements;
}

/// For an update that cannot be replayed: it must happen, and alike on every replica.
std::optional<Judgement> judge_roughly(const Pairing& pairing, const Subject& subject,
                                       const Update& ours, const Entry& theirs) {
  // Honest ratios of an updated weight's error to its noise reach 64.
  constexpr double kMultiple = 256;
  const TensorView reference = pairing.reference.values(theirs);
  const TensorView before = Tiling(ours.before.at("")).read_all();
  const double change = compare(before, reference).distance();
  const double rounding = replay_allowance(reference, &before, theirs.dtype);
  const Entry* gradient = pairing.reference.find(Role::Gradient, subject.step, 0, subject.name);
  const bool is_noise = gradient && pairing.allowances.gradient_rule(*gradient).below_noise;
  const double noise = pairing.allowances.noise(theirs).distance;
  const double allowed =
      is_noise ? kMultiple * (change + noise) : std::min(kMultiple * noise, change / 3) + rounding;
  Judgement judgement =
      judge(subject, ours.after.at(""), reference,
            {.allowed = allowed, .before = before, .degrees = pairing.allowances.degrees()});
  if (judgement.passed() || judgement.finding->cause != Cause::Unknown) return judgement;
  pairing.checker.inconclusive(
      "updates that could not be replayed are further from the reference's than rounding usually "
      "takes them");
  return std::nullopt;
}

Judgements judge_update(const Pairing& pairing, const Weight& weight, const Entry& entry) {
  const Subject subject{entry.step, Kind::Update, weight.name()};
  const Weight itself{weight.reference, {{weight.reference, whole_shard(entry.shape)}}};
  const Update theirs = update_in(pairing.reference, itself, entry.step);
  const Update ours = update_in(pairing.candidate, weight, entry.step);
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

  const auto is_known = [](const Update& u) { return !u.settings || is_replayable(*u.settings); };
  const bool lacks_state = !is_known(ours) && ours.before.size() < theirs.before.size();
  if (is_known(theirs) && !lacks_state) {
    const auto& degrees = pairing.allowances.degrees();
    Judgements judgements = judge_by_replay(subject, ours, theirs.settings, degrees);
    if (root_of(judgements) == nullptr) return judgements;
    // The program may do more to its weights than the optimizer does, such as clamp them.
    if (root_of(judge_by_replay(subject, theirs, theirs.settings, degrees)) == nullptr) {
      if (auto& finding = judgements.front().finding) {
        finding->detail += differences(ours.settings, theirs.settings);
      }
      return judgements;
    }
    pairing.checker.note(
        "updates were not checked by replay where the reference's own are not those of SGD, Adam "
        "or "
        "AdamW alone, but only roughly against the reference's");
  } else {
    pairing.checker.note(fmt::format(
        "the updates of {} were not checked by replay, but only roughly against the reference's",
        (lacks_state ? ours : theirs).settings->algorithm));
  }
  auto judgement = judge_roughly(pairing, subject, ours, entry);
  return judgement ? Judgements{std::move(*judgement)} : Judgements{};
}

}  // namespace

Judgements judge_updates(const Pairing& pairing, int step) {
  Judgements judgements;
  for (const Weight& weight : pairing.weights) {
    if (const Entry* entry = pairing.reference.find(Role::Weight, step, 0, weight.name())) {
      std::ranges::move(judge_update(pairing, weight, *entry), std::back_inserter(judgements));
    }
  }
  return judgements;
}

}  // namespace rankwise::recording
