#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <cmath>

#include "checker/check/comparison.h"
#include "checker/judge/tiling.h"
#include "common/weights/names.h"

namespace rankwise::check {
namespace {

constexpr double kNoiseMultiple = 8;
/// Settings may pass through fp32, as a tensor's learning rate does.
constexpr double kSettingTolerance = 1e-6;
/// These choose a kernel, or are a scheduler's own notes.
constexpr std::array<std::string_view, 9> kIgnoredSettings = {
    "foreach", "fused",  "capturable", "differentiable", "initial_lr", "max_lr",
    "min_lr",  "swa_lr", "step"};

/// A setting that differs is a fault even where the update is too small to show it.
std::optional<Judgement> judge_settings(RunComparison& runs, const WholeTensor& whole,
                                        const Subject& subject) {
  const Entry* own =
      runs.reference().find(Role::Gradient, subject.step, whole.rank(), whole.name());
  if (own == nullptr) return std::nullopt;
  const auto& optimizer = own->fields.at("optimizer");
  const auto followed = runs.guide.settings(whole, subject.step);
  for (const Entry* entry : runs.guide.map.entries(whole, Role::Gradient, subject.step)) {
    const auto& theirs = entry->fields.at("optimizer");
    if (theirs.at("algorithm") != optimizer.at("algorithm")) continue;
    for (const auto& [key, number] : optimizer.at("numbers").items()) {
      const auto found = theirs.at("numbers").find(key);
      if (found == theirs.at("numbers").end() || !found->is_number() || !number.is_number() ||
          std::ranges::count(kIgnoredSettings, key) > 0)
        continue;
      const auto differs = [&](double a, double b) {
        return std::abs(a - b) > kSettingTolerance * std::abs(b);
      };
      const double actual = *found;
      const double expected = followed.value(key, number.get<double>());
      if (differs(expected, number) && !runs.followed_settings.contains(key)) {
        runs.followed_settings.insert(key);
        runs.checker.note(
            fmt::format("the reference followed the run's {}, which may depend on the world size: "
                        "{:.6g} in step {}, where its own was {:.6g}",
                        key, expected, subject.step, number.get<double>()));
      }
      if (!differs(actual, expected)) continue;
      Judgement judgement =
          failure(subject, Cause::Unknown,
                  fmt::format("is made with {} = {:.6g} on rank {}, where it should be {:.6g}", key,
                              actual, entry->rank, expected),
                  {entry->rank});
      judgement.finding->mistake = "setting";
      return judgement;
    }
  }
  return std::nullopt;
}

/// An optimizer that counts fewer steps than the reference's has lost its state.
void explain_by_step_count(const RunComparison& runs, const WholeTensor& whole, Finding& finding) {
  const auto count = [](const Entry& gradient) {
    return gradient.fields.at("optimizer").at("numbers").value("step", 0.0);
  };
  const Entry* own =
      runs.reference().find(Role::Gradient, finding.step, whole.rank(), whole.name());
  for (const Entry* entry : runs.guide.map.entries(whole, Role::Gradient, finding.step)) {
    if (own == nullptr || count(*entry) >= count(*own) ||
        entry->fields["optimizer"]["algorithm"] != own->fields["optimizer"]["algorithm"])
      continue;
    finding.mistake = "optimizer_state";
    finding.detail += fmt::format(
        ": rank {}'s optimizer counts {} steps, and the reference's {}. Restore its state too",
        entry->rank, count(*entry), count(*own));
    return;
  }
}

/// Whether the reference changed a tensor that it had been given, or had begun with.
bool reference_changes(const RunComparison& runs, const Entry& own, const TensorView& before) {
  return compare(before, runs.own_values(own), {.equal_nan = true}).outside > 0;
}

void judge_update(RunComparison& runs, const WholeTensor& whole, int step) {
  const StateMap& map = runs.guide.map;
  const Subject subject{step, whole.role == Role::Weight ? Kind::Update : Kind::Buffer,
                        without_wrappers(whole.start->name)};
  const Entry* own = runs.reference().find(whole.role, step, whole.rank(), whole.name());
  if (own != nullptr && runs.is_repeat(whole.role, *own)) return;
  const ShardedTensor after = map.read(whole, whole.role, step);
  const ShardedTensor earlier = map.read(whole, whole.role, step - 1);
  if (own == nullptr || (!own->fields.contains("exceeds") && own->tensor().shape != after.shape) ||
      after.pieces.empty() || earlier.pieces.empty()) {
    runs.unchecked.push_back({subject.name, "its shape changes, or it is replaced"});
    if (whole.role == Role::Weight)
      runs.checker.inconclusive(
          fmt::format("the weight {} could not be read after step {}", subject.name, step));
    return;
  }
  if (auto judgement = judge_settings(runs, whole, subject))
    return runs.checker.add(std::move(*judgement));
  const TensorView before = Tiling(earlier).read_all();
  if (!map.changes(whole, step) && !reference_changes(runs, *own, before)) return;

  const TensorView expected = runs.own_values(*own);
  const DType stored =
      unit_roundoff(expected.dtype) > unit_roundoff(after.dtype) ? expected.dtype : after.dtype;
  const double noise = runs.noise_of(whole.role, *own, expected).value_or(Noise{}).distance;
  const double allowed =
      std::max(replay_allowance(expected, &before, stored), kNoiseMultiple * noise);
  Judgement judgement = judge(subject, after, expected, {.allowed = allowed, .before = before});
  if (!judgement.passed() && whole.role == Role::Buffer) {
    // Unlike an update, a buffer depends on the data, and on how many passes it came in.
    const auto passes = [&](const RunLog& run) { return run.of_rank(Role::Input, step, 0).size(); };
    const bool replicas_differ = judgement.finding->cause == Cause::ReplicasDiffer &&
                                 std::ranges::count(runs.accepted, "batch_statistics") == 0;
    if (!replicas_differ &&
        (runs.has_other_passes || passes(runs.candidate()) != passes(runs.reference()))) {
      return runs.unchecked.push_back(
          {subject.name, "it differs, but the runs fed it other passes"});
    }
  }
  if (judgement.finding) explain_by_step_count(runs, whole, *judgement.finding);
  runs.checker.add(std::move(judgement));
}

}  // namespace

void judge_updates(RunComparison& runs, int step) {
  for (const WholeTensor& whole : runs.guide.map.tensors) {
    if (runs.is_compared(whole)) judge_update(runs, whole, step);
  }
}

}  // namespace rankwise::check
