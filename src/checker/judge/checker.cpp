#include "checker/judge/checker.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

namespace rankwise {
namespace {

/// The gradients of one step.
struct StepSummary {
  double greatest_allowance = 0;
  int64_t above_noise = 0;
  int64_t below_noise = 0;
  /// Of the gradients that no earlier step has measured, as behind a weight that starts at zero.
  double greatest_first_allowance = 0;
  /// Those below their noise that are not exactly zero.
  int64_t drowned = 0;

  /// Where most gradients are noise, the few others say little about the check.
  double sensitivity() const {
    return above_noise == 0 || drowned > above_noise ? std::max(greatest_allowance, 1.0)
                                                     : greatest_allowance;
  }
};

void add_once(std::vector<std::string>& texts, std::string text) {
  if (std::ranges::find(texts, text) == texts.end()) texts.push_back(std::move(text));
}

}  // namespace

struct Checker::State {
  CheckerOptions options;
  Report report;
  std::map<int, StepSummary> steps;
  std::vector<std::string> doubts;
  std::set<std::string> listed;
  /// By name, the first step in which a gradient was above its noise.
  std::map<std::string, int> first_measured;
  /// By name, whether a gradient has been zero in both runs in every step.
  std::map<std::string, bool> stays_zero;
  bool reference_is_finite = true;
};

Checker::Checker(CheckerOptions options) : state_(std::make_unique<State>()) {
  state_->options = std::move(options);
}

Checker::~Checker() = default;

void Checker::identical(const Subject& subject, const ShardedTensor& candidate,
                        const TensorView& reference) {
  add(judge(subject, candidate, reference, {.degrees = state_->options.degrees}));
}

void Checker::within_noise(const Subject& subject, const ShardedTensor& candidate,
                           const TensorView& reference, const TensorView& calibration) {
  Noise noise = measure_noise(reference, calibration, state_->options.precision);
  noise.is_negligible = noise.is_zero_on_paper();
  within_noise(subject, candidate, reference, noise);
}

void Checker::within_noise(const Subject& subject, const ShardedTensor& candidate,
                           const TensorView& reference, const Noise& noise) {
  add(judge(subject, candidate, reference,
            {.allowed = noise_multiple(subject.step, reference.numel()) * noise.distance,
             .below_noise = noise.is_negligible,
             .degrees = state_->options.degrees}));
}

void Checker::replayed(const Subject& subject, const ShardedTensor& candidate,
                       const TensorView& replay, const std::optional<TensorView>& before) {
  add(judge(subject, candidate, replay,
            {.allowed = replay_allowance(replay, before ? &*before : nullptr, candidate.dtype),
             .before = before,
             .degrees = state_->options.degrees}));
}

void Checker::add(Judgement judgement) {
  Report& report = state_->report;
  const Measurement& measurement = judgement.measurement;
  if (measurement.kind == Kind::Gradient) {
    StepSummary& step = state_->steps[measurement.step];
    const bool is_zero_in_both = judgement.below_noise && measurement.error == 0 &&
                                 (std::isinf(measurement.allowed) || !(measurement.allowed > 0));
    state_->stays_zero.try_emplace(measurement.name, true).first->second &= is_zero_in_both;
    if (judgement.below_noise) {
      ++step.below_noise;
      if (measurement.allowed > 0 && !is_zero_in_both) {
        ++step.drowned;
        unchecked("the gradient of " + measurement.name,
                  "zero but for rounding, so only its size is bounded");
      }
    } else {
      ++step.above_noise;
      step.greatest_allowance = std::max(step.greatest_allowance, measurement.allowed);
      if (state_->first_measured.try_emplace(measurement.name, measurement.step).first->second ==
          measurement.step)
        step.greatest_first_allowance =
            std::max(step.greatest_first_allowance, measurement.allowed);
    }
  }
  if (judgement.replicas_differ && judgement.passed() && measurement.kind == Kind::Gradient) {
    note(
        "some replicas differ by rounding, as atomic kernels make them. With "
        "torch.use_deterministic_algorithms(True), they must have the same bits");
  }
  // Masks and running minima hold infinities on purpose.
  const bool may_be_masked = measurement.kind == Kind::Input ||
                             measurement.kind == Kind::Activation ||
                             measurement.kind == Kind::Buffer;
  if (!judgement.reference_is_finite && !may_be_masked && state_->reference_is_finite) {
    state_->reference_is_finite = false;
    inconclusive(
        fmt::format("the reference itself has NaN or infinite values, first in {} at step {}",
                    measurement.name, measurement.step));
  }
  if (judgement.finding) {
    if (report.findings.empty()) report.error_map = std::move(judgement.error_map);
    report.findings.push_back(std::move(*judgement.finding));
  }
  report.measurements.push_back(std::move(judgement.measurement));
}

void Checker::missing(const Subject& subject) {
  add(failure(subject, Cause::Missing, "is in the reference, but on no rank"));
}

void Checker::inconclusive(std::string reason) { add_once(state_->doubts, std::move(reason)); }

void Checker::note(std::string text) { add_once(state_->report.notes, std::move(text)); }

void Checker::unchecked(std::string name, std::string why) {
  if (state_->listed.insert(name).second)
    state_->report.unchecked.push_back({std::move(name), std::move(why)});
}

void Checker::retract(int step) {
  Report& report = state_->report;
  std::erase_if(report.measurements, [&](const Measurement& m) { return m.step == step; });
  std::erase_if(report.findings, [&](const Finding& finding) { return finding.step == step; });
  if (report.findings.empty()) report.error_map.reset();
  state_->steps.erase(step);
}

bool Checker::diverged() const { return !state_->report.findings.empty(); }

Report Checker::report() const {
  Report report = state_->report;
  report.checked = std::ssize(report.measurements);
  for (const auto& [step, sharpness] : state_->steps) {
    report.steps.push_back({step, sharpness.sensitivity(), sharpness.below_noise});
  }
  if (!report.steps.empty()) report.sensitivity = report.steps.front().sensitivity;
  for (const auto& [step, sharpness] : state_->steps)
    report.sensitivity = std::max(report.sensitivity, sharpness.greatest_first_allowance);

  for (const auto& [name, stays_zero] : state_->stays_zero) {
    if (!stays_zero || diverged() || !state_->reference_is_finite) continue;
    report.unchecked.push_back(
        {"the gradient of " + name,
         "zero in every checked step, as behind a gate that starts at zero: check more steps"});
  }

  std::vector<std::string> doubts = state_->doubts;
  if (report.checked == 0 && doubts.empty()) doubts.emplace_back("nothing was compared");
  if (!(report.sensitivity <= kBluntest) && !diverged() && state_->reference_is_finite) {
    const auto bluntest = std::ranges::find_if(report.measurements, [&](const Measurement& it) {
      return it.kind == Kind::Gradient && it.allowed == report.sensitivity;
    });
    doubts.push_back(fmt::format(
        "the reference is so noisy that {} could be {} wrong and pass: "
        "compare runs in a wider dtype, and seed anything that they draw",
        bluntest == report.measurements.end() ? "a gradient" : "the gradient of " + bluntest->name,
        std::isfinite(report.sensitivity) ? fmt::format("{:.0f}%", 100 * report.sensitivity)
                                          : "wholly"));
  }
  const bool is_sharp_at_first = report.sensitivity <= kBluntest && !diverged();
  for (const auto& step : report.steps) {
    if (!is_sharp_at_first || step.sensitivity <= kBluntest) continue;
    report.unchecked.push_back(
        {fmt::format("the gradients of step {}", step.step),
         fmt::format("their noise is so great that one could pass though wrong by {:.0f}%",
                     100 * step.sensitivity)});
  }
  report.notes.insert(report.notes.begin(), doubts.begin(), doubts.end());
  report.verdict = diverged()       ? Verdict::Diverged
                   : doubts.empty() ? Verdict::Equal
                                    : Verdict::Inconclusive;
  return report;
}

void list_scale_before_clipping(Checker& checker) {
  checker.unchecked("the scale of the gradients before clipping",
                    "the runs do not clip alike, and a clip that bites divides out a factor that "
                    "all gradients share. To check it, raise the limit");
}

}  // namespace rankwise
