#include "checker/check/phase.h"

#include <fmt/format.h>
#include <algorithm>
#include <numeric>
#include <sstream>

#include "checker/check/blocks.h"
#include "checker/check/data_ranks.h"
#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/mapped_file.h"
#include "common/files/text_file.h"

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

/// Each data-parallel rank costs a run of the reference.
constexpr size_t kMostShares = 8;
/// Of the noise, beside the calibration run.
constexpr size_t kMostSamples = 4;
/// Far enough to cross any jump that another order of summing has crossed.
constexpr int kJitterUlps = 32;

bool is_16_bit(const RunLog& run) { return size_of(precision_of(run)) < 4; }

/// Where the candidate makes its data, so that the reference's is replaced at the same places.
std::set<std::string> source_sites(const RunLog& candidate) {
  std::set<std::string> sites;
  for (int step = candidate.first_step(); step <= candidate.last_step(); ++step) {
    for (const Entry* source : candidate.all(Role::Source, step)) {
      if (!source->is("has_rows")) continue;
      sites.insert(source->fields.at("site").get<std::string>());
      for (const std::string site : source->fields.at("cut_from")) sites.insert(site);
    }
  }
  return sites;
}

/// Whether more runs of the reference could clear the run, or name its mistake.
bool is_unexplained(const Report& report) {
  if (report.findings.empty()) return is_near_miss(report);
  const Finding& first = report.findings[0];
  const auto has_no_cause = [](const Finding& finding) {
    return finding.kind == Kind::Gradient &&
           (finding.cause == Cause::Unknown || finding.cause == Cause::Precision);
  };
  return first.mistake.empty() && first.cause != Cause::Unreduced &&
         first.cause != Cause::ReplicasDiffer &&
         (first.kind == Kind::Gradient || first.kind == Kind::Activation) &&
         std::ranges::any_of(report.findings, has_no_cause);
}

/// A setting that is computed from an fp32 loss may be the same in the calibration run by chance.
bool is_setting_nearly_right(const Report& report) {
  return !report.findings.empty() && report.findings[0].mistake == "setting" &&
         report.findings[0].error < inexact_update(DType::Float32);
}

/// Whether the reference may honestly have computed something else.
bool may_lie_in_the_program(const Report& report) {
  return !report.findings.empty() && report.findings[0].step > 0 &&
         report.findings[0].mistake.empty() && report.findings[0].cause != Cause::Unreduced &&
         report.findings[0].cause != Cause::ReplicasDiffer;
}

/// Rows that are joined in the wrong order look like a loss that each rank takes on its own.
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

/// The indices of the data-parallel ranks.
std::vector<size_t> all_shares(const RunLog& candidate) {
  std::vector<size_t> shares(data_ranks(candidate, candidate.first_step()).size());
  std::iota(shares.begin(), shares.end(), 0);
  return shares;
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
  return (data.has_same_inputs || data.may_have_filler || may_be_padded_otherwise) &&
         !data.replacements.empty() &&
         (report.verdict == Verdict::Inconclusive || may_lie_in_the_program(report));
}

/// Whether the reference has the run's rows in another order, and draws more than dropout masks: as
/// negatives, which name rows by their positions.
bool may_draw_positions(const RunLog& reference) {
  const auto may_name_rows = [](const Entry* draw) {
    const Shape& shape = draw->shape();
    return draw->fields.at("distribution").at("name") != "bernoulli" ||
           (shape.size() == 2 && shape[0] == shape[1]);
  };
  return std::ranges::any_of(reference.facts("interleaved"), [&](const Entry* fact) {
    return std::ranges::any_of(reference.all(Role::Draw, fact->step), may_name_rows);
  });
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
      fmt::format("in step {}, {} {}, but by then the run's epochs have ended at other steps than "
                  "the reference's. Give the reference the global batch size with --reference",
                  first.step, first.name, first.detail));
}

/// Frameworks keep flat copies of the weights, which would stay narrow.
bool has_placements(const RunLog& run) {
  return std::ranges::any_of(run.all(Role::Weight, run.first_step() - 1),
                             [](const Entry* weight) { return weight->is("is_placed"); });
}

}  // namespace

std::string RunFailed::summary() const {
  std::istringstream lines(what());
  std::string first;
  std::string place;
  std::string last;
  std::getline(lines, first);
  for (std::string line; std::getline(lines, line);) {
    line.erase(0, line.find_first_not_of(' '));
    const bool is_library = line.find("-packages/") != std::string::npos ||
                            line.find("/rankwise/") != std::string::npos;
    if (line.starts_with("File ") && !is_library) place = line + ": ";
    last = line;
  }
  return fmt::format("{} {}{}", first, place, last);
}

bool Phase::record_candidate() {
  run("candidate", "the command", {{"role", "candidate"}});
  require_steps("candidate", "the command");
  return is_16_bit(RunLog(folder("candidate")));
}

Report Phase::follow_and_judge() {
  const Resumption resumption = probe();
  if (!resumption.doubt.empty()) return {.notes = {resumption.doubt}};
  const int skipped = resumption.skipped_steps;
  const Guide guide = guide_with({});
  options_.show_map(guide.map);
  for (const RunLog* run : {&guide.candidate, &guide.probe}) {
    if (const Entries wrong = run->all(Role::Misplaced, 0); !wrong.empty())
      return {.notes = {fmt::format("on rank {}, {}", wrong[0]->rank,
                                    wrong[0]->fields.value("why", ""))}};
  }
  json settings = {{"role", "reference"},
                   {"candidate", folder("candidate")},
                   {"probe", folder("probe")},
                   {"rules", options_.rules},
                   {"skipped_steps", skipped},
                   {"last_step", std::min(guide.candidate.last_step(), guide.probe.last_step())}};
  Report report = follow(guide, settings);
  if (may_have_left_out_data(report, guide)) {
    options_.progress("trying again with what NumPy or Python makes as data");
    settings["data"] = DataChoice{.takes_derived = true};
    const Guide fuller = guide_with(settings["data"]);
    report = follow(fuller, settings);
    second_guess(fuller, settings, report);
    report.unchecked.push_back(
        {"what NumPy or Python computes within a step", "it may be data, and was taken as given"});
  } else {
    second_guess(guide, settings, report);
  }
  if (resumption.is_unreached) {
    report.unchecked.push_back({"the optimizer's first state",
                                "the run loads weights that the reference does not reach, and was "
                                "taken for a fresh start"});
  }
  if (skipped > 0) {
    report.notes.push_back(
        fmt::format("the run resumes the reference, whose step {} is its step 1", skipped + 1));
  }
  return report;
}

void Phase::second_guess(const Guide& guide, const json& settings, Report& report) {
  const auto is_equal_with = [&](std::string_view what, DataChoice data,
                                 const json& changes = json::object()) {
    options_.progress(fmt::format("trying again with {}", what));
    data.takes_derived = !guide.data.leaves_derived;
    json changed = settings;
    changed.update(changes);
    changed["data"] = data;
    Report again = follow(guide_with(data), changed);
    if (again.verdict == Verdict::Equal) report = std::move(again);
    return report.verdict == Verdict::Equal;
  };
  if (may_come_of_following(report, guide.data))
    is_equal_with("the reference's own data", {.keeps_own = true});
  // On one rank's rows, the reference's own length may make up for their number.
  const bool fits_each_share =
      !report.findings.empty() && report.findings[0].mistake == "local_loss";
  if (const json lengths = other_lengths(guide);
      (may_lie_in_the_program(report) || fits_each_share) && !lengths.empty() &&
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
  if (may_lie_in_the_program(report) && guide.data.replacements.empty() &&
      may_draw_positions(RunLog(folder("reference"))) &&
      is_equal_with("the rows in the order of the ranks",
                    {.shares = all_shares(guide.candidate)})) {
    withhold_verdict(
        report,
        "the run is equal only if the reference takes the rows rank after rank. That is no fault "
        "if its random numbers pick among gathered rows. To be sure, deal each rank a run of rows");
  }
  doubt_epochs(guide, report);
}

Report Phase::follow(const Guide& guide, json settings) {
  try {
    run("reference", "the reference, following the run", settings);
    require_steps("reference", "the following reference");
    settings["role"] = "calibration";
    calibrate(guide, settings);
  } catch (const RunFailed& failure) {
    options_.progress(failure.what());
    std::string summary = failure.summary();
    if (summary.ends_with('.')) summary.pop_back();
    return {.notes = {summary + ". It ran well as it is, so it may assume the size of a "
                                "batch or a dtype, or use its rows' indices again: take those from "
                                "the tensors, or give it the global batch size with --reference"}};
  }
  References references(folder("reference"), folder("calibration"));
  const auto judge = [&] {
    return judge_runs(guide, references, options_.rules, options_.accepted);
  };
  Report report = judge();
  while (is_near_miss(report) && resample(settings, references)) report = judge();
  if (is_unexplained(report) && run_shares(guide, settings, references)) report = judge();
  const bool needs_jitter = is_unexplained(report) || is_setting_nearly_right(report);
  if (needs_jitter && run_jittered(settings, references)) report = judge();
  if (may_lie_in_the_order(report, guide.data) && run_reversed(guide, settings, references))
    report = judge();
  return report;
}

Guide Phase::guide_with(const DataChoice& data) const {
  return {folder("candidate"), folder("probe"), options_.rules, data};
}

fs::path Phase::folder(const std::string& run) const {
  return workspace_.folder_of((is_wide_ ? "wide-" : "") + run);
}

void Phase::run(const std::string& name, std::string what, const json& more) {
  if (is_wide_) what += ", with fp32 for 16-bit types";
  options_.progress("running " + what);
  const fs::path run = folder(name);
  fs::remove_all(run);
  fs::create_directories(run);
  json settings = {{"folder", run},
                   {"scratch", workspace_.temporary() / ("saved-" + run.filename().string())},
                   {"widen", is_wide_},
                   {"adaptors", options_.adaptors},
                   {"first_step", options_.first_step},
                   {"last_step", options_.last_step}};
  settings.update(more);
  const std::string failure = runner_.run(settings);
  fs::remove_all(settings["scratch"].get<fs::path>());
  if (fs::exists(run / "refusal")) fail("{}", printable(read_text(run / "refusal")));
  if (!failure.empty()) {
    throw RunFailed(
        fmt::format("{}{} {}", what, what.find(',') == std::string::npos ? "" : ",", failure));
  }
}

void Phase::require_steps(const std::string& name, std::string_view what) const {
  const auto is_log = [](const std::string& file) { return file.ends_with(".jsonl"); };
  if (std::ranges::any_of(names_in(folder(name)), is_log) &&
      RunLog(folder(name)).last_step() >= options_.first_step)
    return;
  throw RunFailed(fmt::format(
      "{} ended before step {}. A step is a backward pass and an update, counted from the "
      "program's start, in a Python that keeps the PYTHONPATH that it is given",
      what, options_.first_step));
}

Resumption Phase::probe() {
  const RunLog candidate(folder("candidate"));
  json settings = {{"role", "probe"}, {"source_sites", source_sites(candidate)}};
  // Where nothing but their names will pair the weights, it need not store those that it draws.
  if (!runner_.has_own_reference() && options_.rules.rename.empty() && options_.rules.place.empty())
    settings["candidate"] = folder("candidate");
  try {
    run("probe", "the reference", settings);
  } catch (const RunFailed& failure) {
    if (runner_.has_own_reference()) throw;
    throw RunFailed(
        fmt::format("{}\nThat was rank 0's own program, as a world of one. If that "
                    "needs other arguments, give the command with --reference",
                    failure.what()));
  }
  require_steps("probe", "the reference");
  if (options_.first_step > 1 || !runner_.has_own_reference()) return {};
  const Guide guide = guide_with({});
  const auto weight = loaded_weight(guide);
  if (!weight) return {};
  run("seek", "the reference, to find the step at which the run resumes",
      {{"role", "seek"}, {"sought", *weight}});
  if (!fs::exists(folder("seek") / "found")) return unreached(guide);
  if (is_wide_ && options_.precision == Precision::Both)
    return {.doubt = "the reference does not train to the checkpoint's bits"};
  const int skipped = std::stoi(read_text(folder("seek") / "found"));
  settings["skipped_steps"] = skipped;
  run("probe", fmt::format("the reference, past its step {}", skipped), settings);
  require_steps("probe", "the reference, past the step at which the run resumes,");
  return {.skipped_steps = skipped};
}

void Phase::calibrate(const Guide& guide, json& settings) {
  const bool needs_float64 = !is_16_bit(guide.probe) && !is_16_bit(guide.candidate);
  settings["float64"] = needs_float64;
  try {
    if (!needs_float64 || !has_placements(guide.probe)) {
      run("calibration", "the reference in wider types, to measure rounding", settings);
      return require_steps("calibration", "the reference in wider types");
    }
  } catch (const RunFailed& failure) {
    options_.progress(failure.summary());
  }
  settings.update({{"float64", false}, {"jitter", 1}});
  run("calibration", "the reference with its weights moved by an ulp, to measure rounding",
      settings);
  require_steps("calibration", "the reference with its weights moved");
}

std::optional<RunLog> Phase::try_run(const std::string& name, const std::string& what,
                                     const json& settings) {
  try {
    run(name, what, settings);
    require_steps(name, "the reference");
  } catch (const RunFailed&) {
    return std::nullopt;
  }
  return RunLog(folder(name));
}

bool Phase::resample(json settings, References& references) {
  const size_t seed = references.resampled.size() + 1;
  if (seed > kMostSamples) return false;
  settings.update({{"float64", false}, {"jitter", 1}, {"jitter_seed", seed}});
  auto log = try_run(fmt::format("resampled-{}", seed),
                     "the reference with its weights moved by an ulp, to sample the rounding again",
                     settings);
  if (log) references.resampled.push_back(std::move(*log));
  return log.has_value();
}

bool Phase::run_jittered(json settings, References& references) {
  std::deque<RunLog> jittered;
  for (const int ulps : {kJitterUlps, -kJitterUlps}) {
    settings.update({{"float64", false}, {"jitter", ulps}});
    auto log = try_run(ulps > 0 ? "jittered-up" : "jittered-down",
                       "the reference with its weights moved by some ulps, to confirm", settings);
    if (!log) return false;
    jittered.push_back(std::move(*log));
  }
  references.jittered = std::move(jittered);
  return true;
}

bool Phase::run_shares(const Guide& guide, json settings, References& references) {
  const size_t count = all_shares(guide.candidate).size();
  if (count == 1 || guide.probe.world() > 1 ||
      !plan_data(guide.candidate, guide.probe,
                 {.shares = {0}, .takes_derived = !guide.data.leaves_derived})
           .doubts.empty())
    return false;
  for (size_t share = 0; share < std::min(count, kMostShares); ++share) {
    settings["data"]["shares"] = json::array({share});
    auto log = try_run(
        fmt::format("share-{}", share),
        fmt::format("the reference on the rows of data-parallel rank {}, to confirm", share),
        settings);
    if (!log) return false;
    references.shares.push_back(std::move(*log));
  }
  return true;
}

bool Phase::run_reversed(const Guide& guide, json settings, References& references) {
  std::vector<size_t> shares = all_shares(guide.candidate);
  if (shares.size() == 1) return false;
  std::ranges::reverse(shares);
  settings["data"].update({{"shares", shares}, {"extra_padding", 1}});
  references.reversed = try_run(
      "reversed", "the reference on the ranks' rows in reverse order, to confirm", settings);
  return references.reversed.has_value();
}

}  // namespace rankwise::check
