#include "checker/check/second_guesses.h"

#include <fmt/format.h>
#include <algorithm>
#include <cmath>

#include "checker/check/blocks.h"
#include "checker/check/data_ranks.h"
#include "checker/check/following.h"
#include "checker/check/loss_terms.h"
#include "checker/check/trial_weights.h"

namespace rankwise::check {
namespace {

using nlohmann::json;

/// Whether the reference may honestly have computed something else.
bool may_lie_in_the_program(const Report& report) {
  return !report.findings.empty() && report.findings[0].step > 0 &&
         report.findings[0].mistake.empty() && !is_between_replicas(report.findings[0]);
}

bool fits_each_share(const Report& report) {
  return !report.findings.empty() && report.findings[0].mistake == "local_loss";
}

/// Whether the ranks load the reference's batch, and the first of them not its first examples.
bool is_dealt_in_turns(const Guide& guide) {
  const auto first_indices = [](const RunLog& run) {
    const Entries sources = run.all(Role::Source, run.first_step());
    const auto batch =
        std::ranges::find_if(sources, [](const Entry* it) { return it->is("is_loaded"); });
    return batch == sources.end() ? json::array() : (*batch)->fields.at("fetch").at("indices");
  };
  const json theirs = first_indices(guide.candidate);
  const json own = first_indices(guide.probe);
  return guide.data.is_same_batch && theirs.size() < own.size() &&
         !std::equal(theirs.begin(), theirs.end(), own.begin());
}

/// An alarm stands if another order of the ranks has shown that all moves with their rows.
bool may_have_left_out_data(const Report& report, const Guide& guide) {
  return guide.data.leaves_derived &&
         (report.verdict == Verdict::Inconclusive ||
          (may_lie_in_the_program(report) && all_shares(guide.candidate).size() == 1));
}

void withhold_verdict(Report& report, std::string why) {
  report.verdict = Verdict::Inconclusive;
  report.findings.clear();
  report.error_map.reset();
  report.notes.insert(report.notes.begin(), std::move(why));
}

/// Following replaces only the tensors that it sees. Where the reference has the right rows by
/// itself, it may do better without.
bool may_come_of_following(const Report& report, const DataPlan& data) {
  const bool may_be_padded_otherwise = data.is_same_size && !data.padded_steps.empty();
  return (data.has_same_inputs || data.may_have_filler || data.joins_other_uses ||
          may_be_padded_otherwise) &&
         !data.replacements.empty() &&
         (report.verdict == Verdict::Inconclusive || may_lie_in_the_program(report));
}

/// What the run was told by `len(loader)`, at the lines where the reference was told otherwise.
json other_lengths(const Guide& guide) {
  json lengths = json::object();
  const Entries theirs = guide.candidate.facts("lengths");
  const Entries own = guide.probe.facts("lengths");
  if (theirs.empty() || own.empty()) return lengths;
  for (const auto& [line, length] : theirs.back()->fields.at("by_line").items()) {
    if (own.back()->fields.at("by_line").value(line, length) != length) lengths[line] = length;
  }
  return lengths;
}

/// Whether by the end of `step` the run's DataLoaders have run out more often than the reference's.
bool is_in_another_epoch(const Guide& guide, int step) {
  const auto epochs = [&](const RunLog& run) {
    const Entries steps = run.facts("step");
    const auto fact = std::ranges::find(steps, step, &Entry::step);
    return fact == steps.end() ? 0 : (*fact)->fields.value("epochs", 0);
  };
  return guide.has_other_global_batch() && epochs(guide.candidate) != epochs(guide.probe);
}

void doubt_epochs(const Guide& guide, Report& report) {
  if (!may_lie_in_the_program(report) || report.findings[0].step == 1 ||
      !is_in_another_epoch(guide, report.findings[0].step))
    return;
  const Finding& first = report.findings[0];
  withhold_verdict(
      report,
      fmt::format(
          "in step {}, {} differs, but by then the run's epochs have ended at other steps than "
          "the reference's. Give the reference the global batch size with --reference",
          first.step, first.name));
}

/// The first step that some rank takes with no collective while another takes it with some.
const Entry* solitary_step(const RunLog& run) {
  const Entries facts = run.facts("solitary");
  const auto is_partial = [&](const Entry* it) {
    return std::ranges::count(facts, it->step, &Entry::step) < run.world();
  };
  const Entry* first = nullptr;
  for (const Entry* fact : facts) {
    if (fact->step <= run.last_step() && is_partial(fact) && (!first || fact->step < first->step))
      first = fact;
  }
  return first;
}

void doubt_pairing_of_steps(const RunLog& run, Report& report) {
  const Entry* solitary = solitary_step(run);
  if (solitary == nullptr || report.verdict == Verdict::Equal) return;
  if (solitary->step > run.first_step() && !report.findings.empty() &&
      report.findings[0].step < solitary->step)
    return;
  withhold_verdict(report, fmt::format("rank {} takes step {} by itself, as for a probe or a "
                                       "warm-up, so the ranks' steps cannot be paired. Turn that "
                                       "off for the check, or let all ranks take it",
                                       solitary->rank, solitary->step));
}

/// At a late window the reference takes over the run's state. If a difference still depends on how
/// it trained until then, the program keeps more.
void doubt_past(PhaseRuns& runs, const Guide& guide, json settings, Report& report) {
  constexpr double kSameError = 1e-3;
  if (guide.candidate.first_step() == 1 || report.findings.empty()) return;
  const Finding& first = report.findings[0];
  if (first.step < guide.candidate.first_step() || is_between_replicas(first)) return;
  runs.options().progress("trying again with other weights before the first checked step");
  settings["has_other_past"] = true;
  const Report again = follow(runs, guide, settings, Pursuit::Alarm);
  if (!again.findings.empty() && again.findings[0].name == first.name &&
      !(std::abs(again.findings[0].error - first.error) > kSameError * first.error))
    return;
  withhold_verdict(
      report,
      fmt::format("in step {}, {} differs, but depends on the reference's own earlier steps, "
                  "through a tensor or number that is no weight, buffer or optimizer state. Make "
                  "that a buffer, or check from step 1 with --steps {}",
                  first.step, first.name, guide.candidate.last_step()));
}

/// Whether it would change if the reference's gradients had another scale.
bool rests_on_the_scale(const Report& report) {
  if (report.findings.empty()) return report.verdict == Verdict::Equal;
  const Finding& first = report.findings[0];
  return first.kind == Kind::Gradient && !is_between_replicas(first);
}

void doubt_scale_of_loss(PhaseRuns& runs, const Guide& guide, Report& report) {
  if (guide.data.replacements.empty() || guide.data.may_have_filler || !rests_on_the_scale(report))
    return;
  std::string why = doubt_from_fixed_divisor(guide.probe, RunLog(runs.folder("reference")));
  if (!why.empty()) withhold_verdict(report, std::move(why));
}

void second_guess(PhaseRuns& runs, const Guide& guide, const json& settings, Report& report) {
  const auto is_equal_with = [&](std::string_view what, DataChoice data,
                                 const json& changes = json::object()) {
    runs.options().progress(fmt::format("trying again with {}", what));
    data.takes_derived = !guide.data.leaves_derived;
    json changed = settings;
    changed.update(changes);
    changed["data"] = data;
    Report again = follow(runs, runs.guide_with(data), changed, Pursuit::Equality);
    if (again.verdict == Verdict::Equal) report = std::move(again);
    return report.verdict == Verdict::Equal;
  };
  if (may_come_of_following(report, guide.data))
    is_equal_with("the reference's own data", {.keeps_own = true});
  // On one rank's rows, the reference's own length may make up for their number.
  if (const json lengths = other_lengths(guide);
      (may_lie_in_the_program(report) || fits_each_share(report)) && !lengths.empty() &&
      is_equal_with("the lengths of the run's DataLoaders", {}, {{"lengths", lengths}})) {
    report.notes.push_back(
        fmt::format("the reference followed the length of the run's DataLoader, which depends on "
                    "the world size, at {}",
                    lengths.begin().key()));
  }
  if (const int64_t blocks = possible_blocks(guide.probe);
      may_lie_in_the_order(report, guide.data) &&
      plan_data(guide.candidate, guide.probe, {.blocks = blocks}).has_blocks)
    is_equal_with(fmt::format("the rows in {} blocks", blocks), {.blocks = blocks});
  if (may_lie_in_the_order(report, guide.data) && guide.data.has_blocks &&
      is_equal_with("the rows in the order of the ranks", {.blocks = 1})) {
    withhold_verdict(
        report,
        "the run is equal only if the reference takes the rows rank after rank, but it cuts them "
        "into blocks. If they are gathered, cut them first; if not, give it the global batch size");
  }
  if ((may_lie_in_the_program(report) || fits_each_share(report)) &&
      guide.data.replacements.empty() &&
      (is_dealt_in_turns(guide) ||
       !RunLog(runs.folder("reference")).facts("interleaved").empty()) &&
      is_equal_with("the rows in the order of the ranks",
                    {.shares = all_shares(guide.candidate)})) {
    withhold_verdict(
        report,
        "the run is equal only if the reference takes the rows rank after rank, as the ranks "
        "made them. Look for a fault in how they are prepared or weighted. If a row's place "
        "counts, as where gathered rows are mixed, picked or tied, deal each rank a run of rows");
  }
  doubt_pairing_of_steps(guide.candidate, report);
  doubt_epochs(guide, report);
  doubt_scale_of_loss(runs, guide, report);
  if (report.findings.empty()) return;
  if (std::string why = doubt_from_trial_weights(guide, report.findings[0]); !why.empty())
    withhold_verdict(report, std::move(why));
  doubt_past(runs, guide, settings, report);
}

}  // namespace

Report follow_with_second_guesses(PhaseRuns& runs, const Guide& guide, json settings) {
  Report report = follow(runs, guide, settings, Pursuit::Alarm);
  if (!may_have_left_out_data(report, guide)) {
    second_guess(runs, guide, settings, report);
    return report;
  }
  runs.options().progress("trying again with what NumPy or Python makes as data");
  settings["data"] = DataChoice{.takes_derived = true};
  const Guide fuller = runs.guide_with(settings["data"]);
  report = follow(runs, fuller, settings, Pursuit::Alarm);
  second_guess(runs, fuller, settings, report);
  report.unchecked.push_back(
      {"what NumPy or Python computes within a step", "it may be data, and was taken as given"});
  return report;
}

}  // namespace rankwise::check
