#include "checker/check/following.h"

#include <fmt/format.h>
#include <algorithm>

#include "checker/check/comparison.h"
#include "checker/check/data_ranks.h"

namespace rankwise::check {
namespace {

using nlohmann::json;

/// Each data-parallel rank costs a run of the reference.
constexpr size_t kMostShares = 8;
/// Of the noise, beside the calibration run.
constexpr size_t kMostSamples = 4;
/// Far enough to cross any jump that another order of summing has crossed.
constexpr int kJitterUlps = 32;

/// Whether more runs of the reference could clear the run, or name its mistake.
bool is_unexplained(const Report& report) {
  if (report.findings.empty()) return is_near_miss(report);
  const Finding& first = report.findings[0];
  const auto has_no_cause = [](const Finding& finding) {
    return finding.kind == Kind::Gradient &&
           (finding.cause == Cause::Unknown || finding.cause == Cause::Precision);
  };
  return first.mistake.empty() && !is_between_replicas(first) &&
         (first.kind == Kind::Gradient || first.kind == Kind::Activation) &&
         std::ranges::any_of(report.findings, has_no_cause);
}

/// A setting that is computed from an fp32 loss may be the same in the calibration run by chance.
bool is_setting_nearly_right(const Report& report) {
  return !report.findings.empty() && report.findings[0].mistake == "setting" &&
         report.findings[0].error < inexact_update(DType::Float32);
}

/// Frameworks keep flat copies of the weights, which would stay narrow.
bool has_placements(const RunLog& run) {
  return std::ranges::any_of(run.all(Role::Weight, run.first_step() - 1),
                             [](const Entry* weight) { return weight->is("is_placed"); });
}

/// In wider types or, failing that, on moved weights. `settings` is left as that run had it.
void calibrate(PhaseRuns& runs, const Guide& guide, json& settings) {
  const bool needs_float64 = !is_16_bit(guide.probe) && !is_16_bit(guide.candidate);
  settings["float64"] = needs_float64;
  try {
    if (!needs_float64 || !has_placements(guide.probe)) {
      runs.run("calibration", "the reference in wider types, to measure rounding", settings);
      return runs.require_steps("calibration", "the reference in wider types");
    }
  } catch (const RunFailed& failure) {
    runs.options().progress(failure.summary());
  }
  settings.update({{"float64", false}, {"jitter", 1}});
  runs.run("calibration", "the reference with its weights moved by an ulp, to measure rounding",
           settings);
  runs.require_steps("calibration", "the reference with its weights moved");
}

// Each of the next four adds runs to `references`, and returns whether it could.

bool resample(PhaseRuns& runs, json settings, References& references) {
  const size_t seed = references.resampled.size() + 1;
  if (seed > kMostSamples) return false;
  settings.update({{"float64", false}, {"jitter", 1}, {"jitter_seed", seed}});
  auto log = runs.try_run(
      fmt::format("resampled-{}", seed),
      "the reference with its weights moved by an ulp, to sample the rounding again", settings);
  if (log) references.resampled.push_back(std::move(*log));
  return log.has_value();
}

bool run_jittered(PhaseRuns& runs, json settings, References& references) {
  std::deque<RunLog> jittered;
  for (const int ulps : {kJitterUlps, -kJitterUlps}) {
    settings.update({{"float64", false}, {"jitter", ulps}});
    auto log =
        runs.try_run(ulps > 0 ? "jittered-up" : "jittered-down",
                     "the reference with its weights moved by some ulps, to confirm", settings);
    if (!log) return false;
    jittered.push_back(std::move(*log));
  }
  references.jittered = std::move(jittered);
  return true;
}

/// Runs the reference on each data-parallel rank's rows.
bool run_shares(PhaseRuns& runs, const Guide& guide, json settings, References& references) {
  const size_t count = all_shares(guide.candidate).size();
  if (count == 1 || guide.probe.world() > 1 ||
      !plan_data(guide.candidate, guide.probe,
                 {.shares = {0}, .takes_derived = !guide.data.leaves_derived})
           .doubts.empty())
    return false;
  for (size_t share = 0; share < std::min(count, kMostShares); ++share) {
    settings["data"]["shares"] = json::array({share});
    auto log = runs.try_run(
        fmt::format("share-{}", share),
        fmt::format("the reference on the rows of data-parallel rank {}, to confirm", share),
        settings);
    if (!log) return false;
    references.shares.push_back(std::move(*log));
  }
  return true;
}

bool run_reversed(PhaseRuns& runs, const Guide& guide, json settings, References& references) {
  std::vector<size_t> shares = all_shares(guide.candidate);
  if (shares.size() == 1) return false;
  std::ranges::reverse(shares);
  settings["data"].update({{"shares", shares}, {"extra_padding", 1}});
  references.reversed = runs.try_run(
      "reversed", "the reference on the ranks' rows in reverse order, to confirm", settings);
  return references.reversed.has_value();
}

}  // namespace

Report follow(PhaseRuns& runs, const Guide& guide, json settings, Pursuit pursuit) {
  try {
    runs.run("reference", "the reference, following the run", settings);
    runs.require_steps("reference", "the following reference");
    settings["role"] = "calibration";
    calibrate(runs, guide, settings);
  } catch (const RunFailed& failure) {
    runs.options().progress(failure.what());
    std::string summary = failure.summary();
    if (summary.ends_with('.')) summary.pop_back();
    return {.notes = {summary + ". It ran well on its own data, so the ranks' rows, as they were "
                                "joined, do not fit it. Give it the global batch size with "
                                "--reference or, if its code names a batch size or a dtype, take "
                                "those from the tensors"}};
  }
  References references(runs.folder("reference"), runs.folder("calibration"));
  const auto judge = [&] {
    return judge_runs(guide, references, runs.options().rules, runs.options().accepted);
  };
  Report report = judge();
  while (is_near_miss(report) && resample(runs, settings, references)) report = judge();
  // A mistake that is accepted is tested as any other.
  if (pursuit == Pursuit::Equality && runs.options().accepted.empty() &&
      !is_setting_nearly_right(report))
    return report;
  if (is_unexplained(report) && run_shares(runs, guide, settings, references)) report = judge();
  const bool needs_jitter = is_unexplained(report) || is_setting_nearly_right(report);
  if (needs_jitter && run_jittered(runs, settings, references)) report = judge();
  if (may_lie_in_the_order(report, guide.data) && run_reversed(runs, guide, settings, references))
    report = judge();
  return report;
}

bool may_lie_in_the_order(const Report& report, const DataPlan& data) {
  if (report.findings.empty()) return depends_on_order(report);
  const Finding& first = report.findings[0];
  // Padding that is counted scales the loss.
  const bool has_no_cause =
      first.cause == Cause::Unknown ||
      (first.cause == Cause::Scaled && data.padded_steps.contains(first.step));
  return !data.replacements.empty() && first.step > 0 && has_no_cause &&
         (first.kind == Kind::Gradient || first.kind == Kind::Activation);
}

bool is_between_replicas(const Finding& finding) {
  return finding.cause == Cause::Unreduced || finding.cause == Cause::ReplicasDiffer;
}

}  // namespace rankwise::check
