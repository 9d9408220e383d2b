#include "diff/recording/updates.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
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
  /// The gradient on each rank that steps it.
  Entries steppers;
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
    update.steppers = std::move(gradient.entries);
  }
  return update;
}

bool has_optimizer(const Run& run, int step) {
  return std::ranges::any_of(run.all(Role::Gradient, step),
                             [](const Entry* entry) { return entry->optimizer.has_value(); });
}

/// Nothing if that was not recorded.
std::optional<bool> moves_in(const Run& reference, const Weight& weight, int step) {
  const Entry* before = reference.find(Role::Weight, step - 1, 0, weight.name());
  const Entry* after = reference.find(Role::Weight, step, 0, weight.name());
  if (before == nullptr || after == nullptr) return std::nullopt;
  return !identical(reference.values(*before), reference.values(*after));
}

/// Adam and AdamW differ only in how they apply a weight decay.
std::string_view algorithm_of(const OptimizerSettings& settings) {
  if (settings.algorithm != "Adam" && settings.algorithm != "AdamW") return settings.algorithm;
  const auto is_set = [&](const char* key) {
    const auto found = settings.numbers.find(key);
    return found != settings.numbers.end() && found->second != 0;
  };
  const bool decouples = settings.algorithm == "AdamW" || is_set("decoupled_weight_decay");
  return decouples && is_set("weight_decay") ? "AdamW" : "Adam";
}

/// "; lr is 0.02, and 0.01 in the reference"
std::string differences(const OptimizerSettings* ours, const OptimizerSettings* theirs) {
  // A setting may have been held in fp32, and scheduled there.
  constexpr double kLeeway = 1e-5;
  if (ours == nullptr || theirs == nullptr) {
    return ours == theirs
               ? ""
               : fmt::format("; no optimizer steps it in the {}", ours ? "reference" : "candidate");
  }
  const auto difference = [](std::string_view key, const auto& a, const auto& b) {
    return fmt::format("; {} is {}, and {} in the reference", key, a, b);
  };
  if (ours->algorithm != theirs->algorithm && algorithm_of(*ours) != algorithm_of(*theirs)) {
    return difference("the optimizer", ours->algorithm, theirs->algorithm);
  }
  std::string text;
  for (const char* key : {"lr", "weight_decay", "momentum", "dampening", "nesterov", "beta1",
                          "beta2", "eps", "amsgrad", "maximize", "step"}) {
    const auto a = ours->numbers.find(key);
    const auto b = theirs->numbers.find(key);
    if (a != ours->numbers.end() && b != theirs->numbers.end() &&
        std::abs(a->second - b->second) > kLeeway * std::abs(b->second)) {
      text +=
          difference(a->first == "step" ? "the count of steps taken" : key, a->second, b->second);
    }
  }
  if (text.empty() && algorithm_of(*ours) != algorithm_of(*theirs)) {
    return difference("the optimizer", algorithm_of(*ours), algorithm_of(*theirs));
  }
  return text;
}

/// A step can be smaller than the weight's rounding, as in bf16 or early in a warm-up. Its values
/// then pass under any settings, and even with no optimizer.
std::optional<Judgement> judge_settings(const Pairing& pairing, const Subject& subject,
                                        const Weight& weight, const Update& ours,
                                        const OptimizerSettings& theirs) {
  std::string detail;
  std::vector<int> ranks;
  for (const Entry* stepper : ours.steppers) {
    if (!stepper->optimizer) continue;
    const OptimizerSettings& settings = *stepper->optimizer;
    // An optimizer of the program's own may give a setting another meaning.
    const bool are_comparable = settings.algorithm == theirs.algorithm ||
                                (is_replayable(settings) && is_replayable(theirs));
    std::string text = are_comparable ? differences(&settings, &theirs) : "";
    if (text.empty()) continue;
    if (detail.empty()) detail = std::move(text);
    if (std::ranges::count(ranks, stepper->rank) == 0) ranks.push_back(stepper->rank);
  }
  if (!ranks.empty()) {
    std::ranges::sort(ranks);
    return failure(subject, Cause::Unknown, "was made with other settings" + detail, ranks);
  }

  const bool is_left_out =
      ours.settings != nullptr
          ? Tiling(ours.gradient).gap() != nullptr
          : compare(Tiling(ours.after.at("")), Tiling(ours.before.at(""))).distance() == 0;
  if (!is_left_out || moves_in(pairing.reference, weight, subject.step) != true) {
    return std::nullopt;
  }
  if (!has_optimizer(pairing.candidate, subject.step)) {
    pairing.checker.inconclusive(
        "some weights that the reference moves stayed where they were in an update by hand, which "
        "rounding may explain");
    return std::nullopt;
  }
  return failure(subject, Cause::NotUpdated,
                 fmt::format("did not happen; no optimizer steps {} in the candidate",
                             ours.settings != nullptr ? "a part of it" : "it"));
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

Judgements judge_values(const Pairing& pairing, const Subject& subject, const Update& ours,
                        const Update& theirs, const Entry& entry) {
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
        "or AdamW alone, but only roughly against the reference's");
  } else {
    pairing.checker.note(fmt::format(
        "the updates of {} were not checked by replay, but only roughly against the reference's",
        (lacks_state ? ours : theirs).settings->algorithm));
  }
  auto judgement = judge_roughly(pairing, subject, ours, entry);
  return judgement ? Judgements{std::move(*judgement)} : Judgements{};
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

  Judgements judgements = judge_values(pairing, subject, ours, theirs, entry);
  if (root_of(judgements) != nullptr || theirs.settings == nullptr) return judgements;
  auto misset = judge_settings(pairing, subject, weight, ours, *theirs.settings);
  return misset ? Judgements{std::move(*misset)} : judgements;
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

Judgements judge_stall(const Pairing& pairing, int step) {
  const Run& candidate = pairing.candidate;
  if (!has_optimizer(candidate, step - 1) || !has_optimizer(pairing.reference, step) ||
      candidate.all(Role::Loss, step).empty() || !candidate.all(Role::Weight, step).empty()) {
    return {};
  }
  Judgements judgements;
  for (const Weight& weight : pairing.weights) {
    if (moves_in(pairing.reference, weight, step) != true) continue;
    judgements.push_back(
        failure({step, Kind::Update, weight.name()}, Cause::NotUpdated,
                "did not happen; the candidate ran backward, but no optimizer stepped again"));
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
