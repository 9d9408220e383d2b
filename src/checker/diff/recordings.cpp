#include "checker/diff/recordings.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <set>

#include "checker/diff/recording/blame.h"
#include "checker/diff/recording/buffers.h"
#include "checker/diff/recording/doubts.h"
#include "checker/diff/recording/gradients.h"
#include "checker/diff/recording/stall.h"
#include "checker/diff/recording/start.h"
#include "checker/diff/recording/updates.h"
#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/weights/names.h"

namespace rankwise {
namespace {

using namespace recording;

/// The counts that a mean may have been taken over. A recording does not show what they mean.
std::vector<Degree> degrees_of(const Run& candidate, const Alignment& alignment) {
  std::set<int> counts = {candidate.world()};
  for (const Weight& weight : alignment.weights) {
    counts.insert(
        static_cast<int>(std::ranges::count_if(weight.holdings, [&](const Holding& holding) {
          return holding.shard.ranges == weight.holdings[0].shard.ranges;
        })));
  }
  counts.insert(
      static_cast<int>(candidate.all(Role::Loss, 1, candidate.world() - 1, "loss").size()));
  std::vector<Degree> degrees;
  for (const int count : counts) {
    if (count > 1) degrees.push_back({.count = count});
  }
  return degrees;
}

void account_for_steps(const Run& reference, const Run& candidate, Checker& checker) {
  for (const auto& [run, other] : {std::pair(&reference, &candidate), {&candidate, &reference}}) {
    const std::string which = run == &reference ? "the reference" : "the candidate";
    const std::string length = counted(run->steps(), "step");
    if (run->ending() < Ending::Finished && run->steps() <= other->steps()) {
      checker.inconclusive(fmt::format("{} stops after {} ({})", which, length, run->reason()));
    } else if (run->steps() == 0) {
      checker.inconclusive(fmt::format(
          "{} has no step: the recorded process ran no module with gradients. If it starts the "
          "ranks itself, use rankwise.record in each",
          which));
    } else if (run->steps() < other->steps()) {
      const std::string text =
          fmt::format("{} has {}, and the other {}", which, length, other->steps());
      const bool is_intended = run == &reference || run->ending() == Ending::Limit;
      is_intended ? checker.note(text) : checker.inconclusive(text);
    } else if (run == &candidate && run->is_whole() && run->steps() == other->steps() &&
               other->went_on()) {
      checker.inconclusive(
          fmt::format("the candidate ends after {}, and the reference goes on", length));
    }
    if (run == &reference && run->is_whole() &&
        (other->steps() > run->steps() || other->went_on())) {
      checker.unchecked(fmt::format("the candidate's steps after step {}", run->steps()),
                        "the reference takes none");
    }
  }
}

std::map<std::string, Terms> terms_in(const Pairing& pairing, int step) {
  std::map<std::string, Terms> terms;
  for (const Weight& weight : pairing.weights) {
    auto& [greatest, fall_short] = terms[weight.name()];
    fall_short = [&pairing, &weight, step] {
      const Entry* own = pairing.reference.find(Role::Gradient, step, 0, weight.name());
      const Assembly held = assemble(pairing.candidate, weight, Role::Gradient, step);
      return own != nullptr && !held.is_misshapen &&
             falls_short(held.tensor, pairing.reference.values(*own));
    };
    for (const auto& [initial, shard] : weight.holdings) {
      for (const Entry* entry :
           pairing.candidate.all(Role::Gradient, step, initial->rank, initial->name))
        greatest = std::max(greatest, entry->terms);
    }
  }
  return terms;
}

Judgements judge_state(const Pairing& pairing, int step) {
  Judgements judgements = judge_updates(pairing, step);
  std::ranges::move(judge_buffers(pairing, step), std::back_inserter(judgements));
  const auto may_be_replaced = [](const Judgement& it) {
    return it.finding && it.finding->kind != Kind::State && it.finding->mistake.empty();
  };
  for (const Run* run : {&pairing.candidate, &pairing.reference}) {
    if (run->replacers().contains(step) && std::erase_if(judgements, may_be_replaced) > 0)
      pairing.checker.inconclusive(replaced_at_exit(run->replacers().at(step), step));
  }
  const std::map<int, int>& retouchers = pairing.candidate.retouchers();
  if (retouchers.contains(step) && pairing.reference.retouchers().contains(step) &&
      std::erase_if(judgements, may_be_replaced) > 0)
    pairing.checker.inconclusive(replaced_at_exit(retouchers.at(step), step));
  return judgements;
}

void judge_steps(const Pairing& pairing) {
  Checker& checker = pairing.checker;
  const int steps = std::min(pairing.reference.steps(), pairing.candidate.steps());
  std::vector<std::string> unaligned;
  int step = 1;
  for (bool goes_on = true; step <= steps && goes_on && !checker.diverged(); ++step) {
    if (std::string doubt = doubt_from_shifted_update(pairing, step); !doubt.empty())
      return checker.inconclusive(std::move(doubt));
    for (Judgement& judgement : judge_stall(pairing, step)) checker.add(std::move(judgement));
    if (checker.diverged()) break;
    pairing.allowances.begin_step(step, terms_in(pairing, step));
    Forward forward = judge_forward(pairing, step);
    Judgements gradients = judge_gradients(pairing, step);
    if (step == 1 && gradients.empty() && forward.named.empty()) {
      checker.inconclusive("no gradient was compared");
    }
    for (const Output& output : forward.outputs) {
      if (step == 1 && output.match == Match::Absent && !output.module.empty()) {
        unaligned.push_back(output.module);
      }
    }
    StepOutcome outcome = assign_blame(std::move(forward), std::move(gradients),
                                       pairing.has_strangers, pairing.allowances.is_only_a_bound());
    if (step == 1) std::ranges::move(outcome.unaligned, std::back_inserter(unaligned));
    if (outcome.doubt.empty())
      outcome.doubt = doubt_about_passes(pairing, step, outcome.judgements);
    if (!outcome.doubt.empty()) {
      checker.inconclusive(fmt::format("step {}: {}", step, outcome.doubt));
      std::erase_if(outcome.judgements, [](const Judgement& j) { return !j.passed(); });
      goes_on = false;
    } else if (root_of(outcome.judgements) != nullptr) {
      Judgements overrun = judge_overrun(pairing, step);
      goes_on = overrun.empty();
      if (!goes_on) outcome.judgements = std::move(overrun);
    }
    for (Judgement& judgement : outcome.judgements) checker.add(std::move(judgement));
    if (!goes_on) continue;
    Judgements state = judge_state(pairing, step);
    if (const std::string doubt = doubt_about_state(pairing, step, state);
        !doubt.empty() && !checker.diverged())
      return checker.inconclusive(fmt::format("step {}: {}", step, doubt));
    for (Judgement& judgement : state) checker.add(std::move(judgement));
    if (const auto drift = pairing.allowances.runaway_drift(); drift && !checker.diverged()) {
      checker.inconclusive(
          fmt::format("step {} leaves the weights {:.0f}% apart, far more than rounding moves the "
                      "reference's, so the comparison ends there",
                      step, 100 * *drift));
      goes_on = false;
    }
  }
  if (!unaligned.empty() && !checker.diverged()) {
    checker.note(
        fmt::format("these differ from the reference's or could not be placed, and so were checked "
                    "only through the gradients (to check them too, add them by name with "
                    "rankwise.record): {}",
                    some_of(unaligned)));
  }
}

/// The noise is the reference's, and shows no cancellation that only the candidate has.
bool may_be_less_precise(const Report& report) {
  constexpr double kSmall = 2e-3;
  if (report.findings.empty()) return false;
  const Finding& root = report.findings[0];
  return root.step > 0 && root.kind != Kind::Update && root.kind != Kind::State &&
         root.error < kSmall && (root.cause == Cause::Unknown || root.cause == Cause::Scaled);
}

}  // namespace

Report diff_recordings(const std::filesystem::path& reference_folder,
                       const std::filesystem::path& candidate_folder,
                       const RecordingDiffOptions& options) {
  for (const double limit : {options.rtol.value_or(0), options.atol.value_or(0)}) {
    if (limit < 0 || !std::isfinite(limit)) fail("a tolerance is {}: give a number from 0", limit);
  }
  const NameRules rules(options.ignore, options.rename);
  const Declarations declared(options.place);
  const Run reference(reference_folder);
  const Run candidate(candidate_folder, rules);
  if (reference.world() != 1) {
    fail("the reference {} is a run of {} ranks: name the serial run first",
         printable(reference_folder.string()), reference.world());
  }
  std::optional<Run> twin;
  if (!options.calibrate.empty()) require_fair_twin(reference, twin.emplace(options.calibrate));
  const bool twin_overflows = twin && overflows_alone(reference, *twin);
  if (twin_overflows) twin.reset();
  const Run* calibration = twin ? &*twin : nullptr;

  const Alignment alignment = align_weights(reference, candidate, declared);
  Allowances allowances(reference, calibration, options, degrees_of(candidate, alignment));
  Checker checker({allowances.precision(), allowances.degrees()});
  if (std::filesystem::equivalent(reference_folder, candidate_folder))
    checker.note("warning: the recording was compared with itself");
  if (twin_overflows)
    checker.note("the calibration run was left out, as its gradients are NaN or infinite");
  for (const Run* run : {&reference, &candidate}) {
    for (const auto& [name, why] : run->unchecked()) checker.unchecked(run->bare(name), why);
  }
  const int steps = std::min(reference.steps(), candidate.steps());
  // A job that died early may lack weights that it would have recorded.
  if (steps > 0) {
    const Start start = judge_start(reference, candidate, alignment, rules, checker);
    const std::vector<ModuleNames> modules = align_modules(reference, candidate, alignment);
    judge_steps({reference, candidate, calibration, rules, start.weights, modules,
                 start.has_strangers, allowances, checker});
  }
  account_for_steps(reference, candidate, checker);

  if (reference.filtered()) checker.note("the reference recorded only some of its tensors");
  if (!options.rtol && !options.atol && (!twin || twin->steps() < steps)) {
    checker.note(fmt::format(
        "{} allowance is a bound from {}, which is blunter than the noise that a float64 run shows",
        twin ? "past the calibration run's last step, the" : "without --calibrate, the",
        name_of(allowances.precision())));
  }
  Report report = checker.report();
  report.run_went_on = candidate.went_on() || candidate.steps() > steps;
  if (report.sensitivity > kBluntest && std::ranges::any_of(reference.entries(), &Entry::random)) {
    report.notes.emplace_back("the reference drew random numbers: try --no-dropout for all runs");
  }
  if (twin && may_be_less_precise(report)) {
    report.notes.emplace_back(
        "so small an error may also come of a less precise formula, as a variance from raw "
        "moments. To tell, record the candidate with --float64, and compare it with the float64 "
        "run");
  }
  return report;
}

}  // namespace rankwise
