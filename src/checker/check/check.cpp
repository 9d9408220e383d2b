#include "checker/check/check.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>

#include "checker/align/declared.h"
#include "checker/check/comparison.h"
#include "checker/check/mistakes.h"
#include "checker/check/phase.h"
#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/weights/names.h"

namespace rankwise::check {
namespace {

/// The widened runs give the verdict and its sensitivity. Those in 16 bits can only add a fault,
/// or the suspicion of one.
Report combine(Report wide, Report own) {
  if (own.verdict == Verdict::Diverged) {
    if (wide.verdict == Verdict::Equal)
      own.notes.insert(own.notes.begin(),
                       "widened to fp32 the run is equal, so the fault lies in its use of 16 bits");
    return own;
  }
  if (is_near_miss(own) && wide.verdict == Verdict::Equal) {
    own.notes.emplace_back("widened to fp32 the run is equal, so look at its use of 16 bits");
    return own;
  }
  if (wide.steps.empty() && wide.notes == own.notes) return own;
  if (wide.steps.empty() && !own.steps.empty()) {
    own.notes.push_back("checked in 16 bits alone, since widened to fp32 " + wide.notes.at(0));
    return own;
  }
  wide.checked += own.checked;
  if (own.verdict == Verdict::Equal) {
    wide.notes.push_back(fmt::format(
        "the sensitivity is that with fp32 for 16-bit types; as it is, the run is equal at {:.1e}",
        own.sensitivity));
  } else {
    wide.notes.emplace_back("checked with fp32 for 16-bit types");
    wide.unchecked.push_back(
        {"the run's use of 16 bits", "as it is, the run is inconclusive: " + own.notes.at(0)});
  }
  return wide;
}

Report check_wide(const CheckOptions& options, const Workspace& workspace, Runner& runner) {
  PhaseRuns wide(options, workspace, runner, true);
  const bool stays_narrow = record_candidate(wide);
  Report report = follow_and_judge(wide);
  if (stays_narrow)
    report.notes.emplace_back("parts of the run could not be widened, and stayed in 16 bits");
  return report;
}

/// A slip in a rule is better found before the runs.
void validate(const CheckOptions& options) {
  const NameRules names(options.rules.ignore, options.rules.rename);
  const Declarations places(options.rules.place);
  for (const std::string& mistake : options.accepted) {
    if (std::ranges::count(kAcceptableMistakes, mistake) > 0) continue;
    fail("the mistake '{}' cannot be accepted: choose from {}", printable(mistake),
         fmt::join(kAcceptableMistakes, ", "));
  }
}

}  // namespace

Report check(CheckOptions options, const Workspace& workspace, Runner& runner) {
  validate(options);
  for (auto* globs : {&options.rules.ignore, &options.rules.place}) {
    for (std::string& glob : *globs) glob = without_wrappers(glob);
  }
  options.progress(fmt::format(
      "checking steps {} to {}. The command runs once and its reference three times{}, and again "
      "to confirm an alarm. Each run may write its usual files, but saves no model",
      options.first_step, options.last_step,
      options.precision == Precision::Both ? " (a 16-bit program twice as often)" : ""));
  if (options.precision == Precision::Wide) return check_wide(options, workspace, runner);
  PhaseRuns own(options, workspace, runner, false);
  if (!record_candidate(own) || options.precision == Precision::Own) return follow_and_judge(own);
  Report wide;
  try {
    wide = check_wide(options, workspace, runner);
  } catch (const RunFailed& failure) {
    options.progress(failure.what());
    wide.notes = {failure.summary()};
  }
  if (wide.verdict != Verdict::Diverged) return combine(std::move(wide), follow_and_judge(own));
  wide.notes.emplace_back("found with fp32 for 16-bit types, so the fault is one of logic");
  return wide;
}

}  // namespace rankwise::check
