#include "checker/check/comparison.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <array>
#include <ranges>
#include <set>

#include "checker/check/data_faults.h"
#include "checker/check/duplicated_data.h"
#include "checker/check/replicas.h"
#include "checker/check/sketch.h"
#include "checker/check/stage_data.h"
#include "checker/check/stuck_draws.h"
#include "common/base/text.h"
#include "common/numeric/compare.h"
#include "common/numeric/convert.h"
#include "common/weights/names.h"
#include "common/weights/torch_types.h"

namespace rankwise::check {
namespace {

void note_what_was_followed(RunComparison& runs) {
  std::vector<std::string> followed = {"weights and gradients at each step"};
  if (const auto& lines = runs.guide.data.lines; !lines.empty()) {
    followed.push_back(fmt::format("data (made at {})", fmt::join(lines, ", ")));
    if (!runs.checker.diverged()) {
      runs.checker.unchecked("how the data was read and prepared",
                             "the ranks' rows were taken as given");
      if (runs.guide.data.lacks_rows) {
        runs.checker.unchecked("whether the ranks are meant to have the same rows",
                               "together they have fewer than the reference, as without a sampler");
      }
      for (const std::string& line : runs.guide.data.lines_relative_to_batch) {
        runs.checker.unchecked("what counts within a rank's batch at " + line,
                               "it was joined as it is, and may need an offset for each rank");
      }
      for (const std::string& line : runs.guide.data.lines_reworked) {
        runs.checker.unchecked("what is computed from the batch or its draws, up to " + line,
                               "an operand there cannot be followed, so it was taken as given");
      }
      for (const std::string& line : runs.guide.data.lines_after_models) {
        runs.checker.unchecked("what a model computed for the data at " + line,
                               "it was sampled or kept for later, and so taken as given");
      }
    }
  }
  for (int step = runs.reference().first_step(); step <= runs.reference().last_step(); ++step) {
    if (runs.reference().all(Role::Draw, step).empty()) continue;
    followed.emplace_back("dropout masks and other draws");
    break;
  }
  if (runs.candidate().first_step() > 1)
    followed.emplace_back("optimizer state before the first checked step");
  runs.checker.note(fmt::format("the reference followed the run's {}", fmt::join(followed, "; ")));
}

/// The reference evaluates as rank 0 does, so a finding may name the ranks that are right.
void note_modes(RunComparison& runs) {
  std::map<std::pair<int, std::string>, std::array<std::set<int>, 2>> ranks_by_mode;
  for (const Entry* fact : runs.candidate().facts("mode"))
    ranks_by_mode[{fact->step, fact->fields.at("module")}][fact->is("is_training")].insert(
        fact->rank);
  for (const auto& [evaluating, training] : ranks_by_mode | std::views::values) {
    if (evaluating.empty() || std::ranges::includes(evaluating, training)) continue;
    return runs.checker.note(
        fmt::format("a model is trained in eval mode on {} alone: call train() after evaluating",
                    list_ranks({evaluating.begin(), evaluating.end()})));
  }
}

/// The finding for ranks that left out the whole update of `step`.
Judgement left_out(const RunComparison& runs, int step, const Entries& facts,
                   std::string_view why) {
  std::vector<int> ranks;
  for (const Entry* fact : facts) {
    if (fact->step == step && std::ranges::count(ranks, fact->rank) == 0)
      ranks.push_back(fact->rank);
  }
  const Entries gradients = runs.guide.probe.all(Role::Gradient, step);
  return failure({step, Kind::Update,
                  gradients.empty() ? "the model" : without_wrappers(gradients.back()->name)},
                 Cause::NotUpdated, fmt::format("did not happen on {}: {}", list_ranks(ranks), why),
                 ranks);
}

void judge_lengths(RunComparison& runs, int last) {
  const RunLog& candidate = runs.candidate();
  const Entries abandoned = candidate.facts("abandoned");
  if (!runs.checker.diverged() && std::ranges::count(abandoned, last + 1, &Entry::step) > 0 &&
      runs.guide.probe.last_step() > last) {
    return runs.checker.add(
        left_out(runs, last + 1, abandoned, "backward ran, but no optimizer stepped again"));
  }
  std::vector<int> behind;
  int furthest = 0;
  for (int rank = 0; rank < candidate.world(); ++rank)
    furthest = std::max(furthest, candidate.last_step(rank));
  for (int rank = 0; rank < candidate.world(); ++rank) {
    if (candidate.last_step(rank) < furthest) behind.push_back(rank);
  }
  if (!behind.empty()) {
    runs.checker.inconclusive(fmt::format("{} took {}, and other ranks more", list_ranks(behind),
                                          counted(candidate.last_step(), "step")));
  } else if (last < furthest) {
    runs.checker.inconclusive(
        fmt::format("the reference ended after step {}, and the run went on. Let it take as many "
                    "steps, or check fewer",
                    last));
  } else if (last < candidate.header().at("last_step")) {
    runs.checker.note(fmt::format("the run ended after step {}", last));
  }
}

/// The step before the first that a GradScaler skipped in either run, if that is before `last`.
int before_overflow(RunComparison& runs, int last) {
  for (const RunLog* run : {&runs.candidate(), &runs.reference(), &runs.references.calibration}) {
    const Entries overflows = run->facts("overflow");
    if (overflows.empty() || overflows[0]->step > last) continue;
    runs.checker.inconclusive(
        fmt::format("a GradScaler skipped step {}, as gradients were not finite: lower its "
                    "init_scale, or check later steps",
                    overflows[0]->step));
    last = overflows[0]->step - 1;
  }
  return last;
}

/// Ranks that skip a step apart from the others go on with other weights and another loss scale.
void judge_skips(RunComparison& runs, int step) {
  const auto in_step = [&](const char* name) {
    std::set<int> ranks;
    for (const Entry* fact : runs.candidate().facts(name)) {
      if (fact->step == step) ranks.insert(fact->rank);
    }
    return ranks.size();
  };
  if (runs.checker.diverged() || in_step("overflow") == 0 ||
      in_step("overflow") == in_step("loss_scale"))
    return;
  Judgement judgement =
      left_out(runs, step, runs.candidate().facts("overflow"),
               "a GradScaler skipped it there alone. Share the overflow flag between the ranks, as "
               "ShardedGradScaler does");
  judgement.finding->mistake = "loss_scale";
  runs.checker.add(std::move(judgement));
}

bool is_excused_by(const Report& report, std::string_view excuse) {
  const auto gives_it = [&](const std::string& note) { return note.ends_with(excuse); };
  return report.findings.empty() && std::ranges::any_of(report.notes, gives_it);
}

}  // namespace

double RunComparison::settings_rounding(const WholeTensor& whole, int step,
                                        const nlohmann::json& theirs) const {
  const Entry* own = reference().find(Role::Gradient, step, whole.rank(), whole.name());
  if (own == nullptr) return rankwise::settings_rounding(theirs);
  const nlohmann::json& ours = own->optimizer()["numbers"];
  const auto is_shared = [&](const char* key) {
    return theirs.value(key, 0.0) == ours.value(key, 0.0);
  };
  if (std::ranges::all_of(std::array{"fused", "capturable", "beta1", "beta2"}, is_shared)) return 0;
  return std::max(rankwise::settings_rounding(theirs), rankwise::settings_rounding(ours));
}

bool RunComparison::doubts_update(const Judgement& judgement) {
  const Entries facts = reference().facts("noisy_updates");
  const auto fact = std::ranges::find(facts, judgement.measurement.step, &Entry::step);
  if (judgement.passed() || fact == facts.end() ||
      judgement.finding->cause == Cause::ReplicasDiffer ||
      judgement.finding->cause == Cause::NotUpdated)
    return false;
  checker.inconclusive("the updates differ, but " + (*fact)->fields.at("text").get<std::string>());
  has_other_path = true;
  return true;
}

bool RunComparison::is_compared(const WholeTensor& whole) const {
  return !whole.locations.empty() && !names.ignores(without_wrappers(whole.start->name));
}

bool RunComparison::is_repeat(Role role, const Entry& own) const {
  for (int rank = 0; rank < own.rank; ++rank) {
    const Entry* other = reference().find(role, own.step, rank, own.name);
    const std::string weight = own.fields.value("weight", own.name);
    const WholeTensor* whole = guide.map.find(rank, weight);
    if (other != nullptr && whole != nullptr && other->tensor().digest == own.tensor().digest &&
        std::ranges::equal(whole->locations, guide.map.find(own.rank, weight)->locations, {},
                           &Location::local, &Location::local) &&
        other->fields.value("shard", nlohmann::json()) ==
            own.fields.value("shard", nlohmann::json()))
      return true;
  }
  return false;
}

std::vector<double> sketch_in(const RunLog& run, const Entry& entry) {
  std::vector<double> sketch = to_doubles(run.values(entry));
  for (double& sum : sketch) sum *= entry.scale();
  return sketch;
}

std::optional<Noise> RunComparison::noise_of(Role role, const Entry& own,
                                             const TensorView& values) const {
  const Entry* wide = references.calibration.find(role, own.step, own.rank, own.name);
  const TensorView sketch = sketch_of(values);
  if (wide == nullptr || wide->tensor().shape != sketch.shape) return std::nullopt;
  const Comparison between =
      compare(sketch, view_of_doubles(sketch_in(references.calibration, *wide), sketch.shape),
              {.equal_nan = true});
  if (!std::isfinite(between.distance())) return std::nullopt;
  return Noise{between.distance(), between.reference_norm()};
}

bool is_near_miss(const Report& report) { return is_excused_by(report, kNearTheNoise); }

bool depends_on_order(const Report& report) { return is_excused_by(report, kDependsOnOrder); }

DType precision_of(const RunLog& run) {
  DType narrowest = DType::Float64;
  for (const Entry* fact : run.facts("dtype")) {
    const auto type = torch_type_named(fact->fields.at("dtype").get<std::string>());
    if (type && unit_roundoff(type->dtype) > unit_roundoff(narrowest)) narrowest = type->dtype;
  }
  return narrowest;
}

namespace {

Report judge_steps(const Guide& guide, const References& references, const AlignmentRules& rules,
                   const std::vector<std::string>& accepted) {
  const RunLog& candidate = guide.candidate;
  const DType precision =
      std::ranges::max(precision_of(candidate), precision_of(references.own), {}, unit_roundoff);
  RunComparison runs{guide,    references, {rules.ignore, rules.rename},
                     accepted, precision,  Checker({.precision = precision})};
  const int last = std::min({candidate.last_step(), guide.probe.last_step(),
                             references.own.last_step(), references.calibration.last_step()});
  judge_start(runs);
  if (candidate.first_step() == 1 && !runs.checker.diverged()) judge_optimizer_state(runs, 0);
  doubt_stage_data(runs);
  const int last_finite = before_overflow(runs, last);
  for (int step = candidate.first_step(); step <= last_finite && !runs.checker.diverged(); ++step) {
    judge_passes(runs, step);
    if (runs.has_other_path) break;
    judge_updates(runs, step);
    if (runs.has_other_path) break;
    if (!runs.checker.diverged()) judge_optimizer_state(runs, step);
    if (runs.has_other_path) break;
  }
  if (last_finite < last) judge_skips(runs, last_finite + 1);
  judge_lengths(runs, last);
  if (!runs.checker.diverged()) doubt_repeated_passes(runs);
  if (!runs.checker.diverged()) doubt_stuck_draws(runs);
  note_modes(runs);
  note_what_was_followed(runs);
  Report report = runs.checker.report();
  if (report.steps.empty() && report.verdict == Verdict::Equal) {
    report.verdict = Verdict::Inconclusive;
    report.notes.insert(report.notes.begin(), "no gradient was compared");
  }
  for (const StepSensitivity& step : report.steps)
    report.sensitivity = std::max(report.sensitivity, step.sensitivity);
  if (report.verdict == Verdict::Equal && !(report.sensitivity <= kBluntest)) {
    report.verdict = Verdict::Inconclusive;
    report.notes.insert(
        report.notes.begin(),
        "a later step's gradients are too near their noise, or zero: check others with --steps");
  }
  const Entry* ending = candidate.find(Role::Fact, last, 0, "step");
  report.run_went_on = ending != nullptr && ending->is("goes_on");
  return report;
}

}  // namespace

Report judge_runs(const Guide& guide, const References& references, const AlignmentRules& rules,
                  const std::vector<std::string>& accepted) {
  Report report = judge_steps(guide, references, rules, accepted);
  const std::vector<std::string> idle = idle_replicas_at_fault(guide.map, report);
  if (idle.empty()) return report;
  AlignmentRules without = rules;
  without.ignore.insert(without.ignore.end(), idle.begin(), idle.end());
  Report rest = judge_steps(guide, references, without, accepted);
  if (rest.verdict != Verdict::Equal) return report;
  rest.verdict = Verdict::Inconclusive;
  std::erase_if(rest.unchecked,
                [&](const Unchecked& it) { return std::ranges::count(idle, it.name) > 0; });
  rest.notes.insert(rest.notes.begin(),
                    fmt::format("the ranks hold different values in {}, which no checked step "
                                "changes or reads. If that prepares the data, or is used in later "
                                "steps, broadcast it; if not, leave it out with --ignore",
                                some_of(idle)));
  return rest;
}

}  // namespace rankwise::check
