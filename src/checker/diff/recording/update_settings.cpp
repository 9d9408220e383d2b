#include "checker/diff/recording/update_settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "checker/judge/setting.h"
#include "checker/judge/tiling.h"

namespace rankwise::recording {
namespace {

/// Those of torch's optimizers that change the result. A program's own keys may differ by rank.
constexpr std::array kSettings{"lr",
                               "weight_decay",
                               "momentum",
                               "dampening",
                               "nesterov",
                               "beta1",
                               "beta2",
                               "eps",
                               "amsgrad",
                               "maximize",
                               "alpha",
                               "centered",
                               "rho",
                               "lr_decay",
                               "momentum_decay",
                               "lambd",
                               "t0",
                               "beta2_decay",
                               "d",
                               "ns_steps",
                               "eps[0]",
                               "eps[1]",
                               "etas[0]",
                               "etas[1]",
                               "step_sizes[0]",
                               "step_sizes[1]",
                               "step"};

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

bool ignores_step_count(const OptimizerSettings& settings) {
  const auto decay = settings.numbers.find("lr_decay");
  return settings.algorithm == "Adagrad" && decay != settings.numbers.end() && decay->second == 0;
}

SettingNoise noise_of(const Pairing& pairing, const Weight& weight, const std::string& key) {
  const auto setting = [&](const Run& run, int step) -> std::optional<double> {
    const Entry* gradient = run.find(Role::Gradient, step, 0, weight.name());
    if (gradient == nullptr || !gradient->optimizer || !gradient->optimizer->numbers.contains(key))
      return std::nullopt;
    return gradient->optimizer->numbers.at(key);
  };
  SettingNoise noise(pairing.allowances.precision(), pairing.twin != nullptr);
  for (int step = 1; pairing.twin != nullptr && step <= pairing.twin->steps(); ++step) {
    const auto own = setting(pairing.reference, step);
    const auto wider = setting(*pairing.twin, step);
    if (own && wider) noise.add(*own, *wider);
  }
  // A setting that is the same in every step follows no tensor, and nor does the count of steps.
  const int steps = pairing.reference.steps();
  bool is_constant = steps > 1;
  for (int step = 2; step <= steps; ++step)
    is_constant &= setting(pairing.reference, step) == setting(pairing.reference, 1);
  if (pairing.twin == nullptr && !is_constant && key != "step") noise.mark_uncalibrated();
  return noise;
}

void list_other_settings(Checker& checker, const OptimizerSettings& ours,
                         const OptimizerSettings& theirs) {
  constexpr std::array kKernelFlags{"foreach", "fused", "capturable", "differentiable"};
  if (is_replayable(theirs)) return;
  for (const auto& [key, expected] : theirs.numbers) {
    const auto found = ours.numbers.find(key);
    if (found == ours.numbers.end() || is_same_setting(found->second, expected) ||
        std::ranges::count(kSettings, key) > 0 || std::ranges::count(kKernelFlags, key) > 0)
      continue;
    checker.unchecked(fmt::format("the setting {} of {}", key, theirs.algorithm),
                      "it is not the reference's, and only the optimizer knows what it means");
  }
}

}  // namespace

OptimizerSettings due_settings(const Pairing& pairing, const Weight& weight, int step,
                               const OptimizerSettings* ours, OptimizerSettings theirs) {
  for (auto& [key, expected] : theirs.numbers) {
    if (ours == nullptr || !ours->numbers.contains(key)) continue;
    const double actual = ours->numbers.at(key);
    if (actual == expected) continue;
    const SettingNoise::Fit fit = noise_of(pairing, weight, key).fit(actual, expected);
    if (fit == SettingNoise::Fit::Doubtful) {
      pairing.checker.inconclusive(fmt::format(
          "step {} is made with {} = {:.12g}, where the reference has {:.12g}. Rounding may "
          "explain that, if it is computed from a tensor{}",
          step, key, actual, expected, pairing.twin ? "" : "; --calibrate tells"));
    }
    if (fit != SettingNoise::Fit::Beyond) expected = actual;
  }
  return theirs;
}

std::string differences(const OptimizerSettings* ours, const OptimizerSettings* theirs) {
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
  const auto digits = [](double value) { return fmt::format("{:.12g}", value); };
  std::string text;
  for (const char* key : kSettings) {
    const auto a = ours->numbers.find(key);
    const auto b = theirs->numbers.find(key);
    if (key == std::string_view("step") && ignores_step_count(*theirs)) continue;
    if (a != ours->numbers.end() && b != theirs->numbers.end() &&
        !is_same_setting(a->second, b->second)) {
      text += difference(a->first == "step" ? "the count of steps taken" : key, digits(a->second),
                         digits(b->second));
    }
  }
  if (text.empty() && algorithm_of(*ours) != algorithm_of(*theirs)) {
    return difference("the optimizer", algorithm_of(*ours), algorithm_of(*theirs));
  }
  return text;
}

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
    if (!are_comparable) continue;
    list_other_settings(pairing.checker, settings, theirs);
    const OptimizerSettings due = due_settings(pairing, weight, subject.step, &settings, theirs);
    std::string text = differences(&settings, &due);
    if (text.empty()) continue;
    if (detail.empty()) detail = std::move(text);
    if (std::ranges::count(ranks, stepper->rank) == 0) ranks.push_back(stepper->rank);
  }
  if (!ranks.empty()) {
    std::ranges::sort(ranks);
    Judgement judgement =
        failure(subject, Cause::Unknown, "was made with other settings" + detail, ranks);
    judgement.finding->mistake = "setting";
    return judgement;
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

}  // namespace rankwise::recording
