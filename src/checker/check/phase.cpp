#include "checker/check/phase.h"

#include <fmt/format.h>
#include <algorithm>

#include "checker/check/comparison.h"
#include "checker/check/resumption.h"
#include "checker/check/second_guesses.h"
#include "common/files/text_file.h"

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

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

/// Runs the reference as it is, and on to where the run resumes it, if it does.
Resumption probe(PhaseRuns& runs) {
  const RunLog candidate(runs.folder("candidate"));
  json settings = {{"role", "probe"}, {"source_sites", source_sites(candidate)}};
  // Where nothing but their names will pair the weights, it need not store those that it draws.
  if (!runs.has_own_reference() && runs.options().rules.rename.empty() &&
      runs.options().rules.place.empty())
    settings["candidate"] = runs.folder("candidate");
  try {
    runs.run("probe", "the reference", settings);
  } catch (const RunFailed& failure) {
    if (runs.has_own_reference()) throw;
    throw RunFailed(
        fmt::format("{}\nThat was rank 0's own program, as a world of one. If that "
                    "needs other arguments, give the command with --reference",
                    failure.what()));
  }
  runs.require_steps("probe", "the reference");
  if (runs.options().first_step > 1 || !runs.has_own_reference()) return {};
  const Guide guide = runs.guide_with({});
  const auto weight = loaded_weight(guide);
  if (!weight) return {};
  runs.run("seek", "the reference, to find the step at which the run resumes",
           {{"role", "seek"}, {"sought", *weight}});
  if (!fs::exists(runs.folder("seek") / "found")) return unreached(guide);
  if (runs.is_wide() && runs.options().precision == Precision::Both)
    return {.doubt = "the reference does not train to the checkpoint's bits"};
  const int skipped = std::stoi(read_text(runs.folder("seek") / "found"));
  settings["skipped_steps"] = skipped;
  runs.run("probe", fmt::format("the reference, past its step {}", skipped), settings);
  runs.require_steps("probe", "the reference, past the step at which the run resumes,");
  return {.skipped_steps = skipped};
}

}  // namespace

bool record_candidate(PhaseRuns& runs) {
  runs.run("candidate", "the command", {{"role", "candidate"}});
  runs.require_steps("candidate", "the command");
  return is_16_bit(RunLog(runs.folder("candidate")));
}

Report follow_and_judge(PhaseRuns& runs) {
  const Resumption resumption = probe(runs);
  if (!resumption.doubt.empty()) return {.notes = {resumption.doubt}};
  const int skipped = resumption.skipped_steps;
  const Guide guide = runs.guide_with({});
  runs.options().show_map(guide.map);
  for (const RunLog* run : {&guide.candidate, &guide.probe}) {
    if (const Entries wrong = run->all(Role::Misplaced, 0); !wrong.empty())
      return {.notes = {fmt::format("on rank {}, {}", wrong[0]->rank,
                                    wrong[0]->fields.value("why", ""))}};
  }
  json settings = {{"role", "reference"},
                   {"candidate", runs.folder("candidate")},
                   {"probe", runs.folder("probe")},
                   {"rules", runs.options().rules},
                   {"skipped_steps", skipped},
                   {"last_step", std::min(guide.candidate.last_step(), guide.probe.last_step())}};
  Report report = follow_with_second_guesses(runs, guide, settings);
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

}  // namespace rankwise::check
