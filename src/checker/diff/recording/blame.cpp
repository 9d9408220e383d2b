#include "checker/diff/recording/blame.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <iterator>

#include "checker/judge/subject.h"

namespace rankwise::recording {
namespace {

/// Of an error in a model's input.
constexpr double kMostMagnified = 10;

using Outputs = std::vector<Output>;

constexpr std::string_view kNoDropout =
    "record all runs with --no-dropout, and turn any other noise off";

const Output* last_compared(const Outputs& outputs) {
  const auto found = std::find_if(outputs.rbegin(), outputs.rend(), [](const Output& output) {
    return output.match != Match::Absent;
  });
  return found == outputs.rend() ? nullptr : &*found;
}

/// Whether a module around this one came out right all the same.
bool is_made_good(const Outputs& outputs, size_t index) {
  return std::any_of(outputs.begin() + index + 1, outputs.end(), [&](const Output& later) {
    return later.match == Match::Full && later.module != outputs[index].module &&
           is_within(outputs[index].module, later.module);
  });
}

bool ranks_disagree(const Output& differing) {
  const Cause cause = differing.judgement->finding->cause;
  return cause == Cause::ReplicasDiffer || cause == Cause::Unreduced;
}

/// Whether each rank may hold a form of its own, as of an embedding that is masked afterwards.
bool may_be_private(const Output& output) {
  return output.match == Match::Differs &&
         output.judgement->finding->cause == Cause::ReplicasDiffer;
}

/// The next output that was compared, or the end.
size_t next_compared(const Outputs& outputs, size_t index) {
  ++index;
  while (index < outputs.size() && outputs[index].match == Match::Absent) ++index;
  return index;
}

bool is_private(const Outputs& outputs, size_t index) {
  const size_t next = next_compared(outputs, index);
  return may_be_private(outputs[index]) && next < outputs.size() &&
         outputs[next].match == Match::Full;
}

/// The first output from which the rest of forward does not recover.
std::optional<size_t> first_fault(const Outputs& outputs, bool loss_differs) {
  const Output* last = last_compared(outputs);
  if (last == nullptr || last->match == Match::Full) return std::nullopt;
  if (last->match == Match::Partial && !loss_differs) return std::nullopt;
  std::vector<size_t> faults;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].match == Match::Differs && !is_made_good(outputs, i) &&
        !is_private(outputs, i)) {
      faults.push_back(i);
    }
  }
  // Ranks that agree again in the next output were entitled to differ before it.
  if (!faults.empty() && !ranks_disagree(outputs[faults[0]])) return faults[0];
  if (faults.size() > 1 && !ranks_disagree(outputs[faults[1]]) &&
      outputs[faults[1]].is_replicated) {
    return faults[1];
  }
  // If they still disagree after a partial sum, then it was never reduced.
  for (size_t i = faults.empty() ? outputs.size() : faults[0];
       i > 0 && outputs[i - 1].match != Match::Full; --i) {
    if (outputs[i - 1].match == Match::Partial) return i - 1;
  }
  return faults.empty() ? std::nullopt : std::optional(faults[0]);
}

/// The module in whose random numbers a difference at `fault` or, without one, in the loss may
/// begin.
const Output* random_source(const Outputs& outputs, std::optional<size_t> fault) {
  const size_t latest = !fault                            ? outputs.size()
                        : may_be_private(outputs[*fault]) ? next_compared(outputs, *fault)
                                                          : *fault;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Output& output = outputs[i];
    if (!output.random || output.match == Match::Full || is_made_good(outputs, i)) continue;
    if (i <= latest || is_within(outputs[*fault].module, output.module)) return &output;
  }
  return nullptr;
}

bool is_unexplained(const Finding& finding) {
  return finding.cause == Cause::Unknown || finding.cause == Cause::ReplicasDiffer;
}

/// Whether the model's output is wrong beyond any doubt about its placement.
bool output_is_wrong(const Outputs& outputs) {
  if (outputs.empty()) return false;
  const Output& last = outputs.back();
  // Unless something divides a factor out again, it shows in the gradients.
  return last.match == Match::Differs && last.is_whole && !ranks_disagree(last) &&
         last.judgement->finding->cause != Cause::Scaled;
}

/// Whether the last output differs in a way that right gradients do not clear.
bool may_be_hidden(const Forward& forward) {
  const Output& last = forward.outputs.back();
  if (forward.may_differ_idly || last.match != Match::Differs) return false;
  if (forward.is_loss_blind) return !forward.loss->passed();
  return output_is_wrong(forward.outputs) && last.judgement->finding->cause == Cause::Unknown;
}

/// Beside an input that is the reference's, others may count within a rank's rows, as offsets do.
/// They are then no proof of other data.
Judgements without_local_inputs(const Judgements& judgements) {
  const auto is_input = [](const Judgement& it) { return it.measurement.kind == Kind::Input; };
  const auto is_right_input = [&](const Judgement& it) { return is_input(it) && it.passed(); };
  Judgements rest;
  std::ranges::remove_copy_if(judgements, std::back_inserter(rest), is_input);
  return std::ranges::any_of(judgements, is_right_input) && root_of(rest) ? rest : judgements;
}

std::string doubt_about(const Forward& forward, const Judgements& judgements,
                        std::optional<size_t> fault, bool begins_in_forward, bool has_strangers) {
  const Finding& root = *root_of(judgements);
  if (root.kind == Kind::Input) return "";
  const Output* last = last_compared(forward.outputs);
  const bool forward_is_right =
      last != nullptr && last == &forward.outputs.back() && last->match == Match::Full;
  if (begins_in_forward && !forward_is_right) {
    if (const Output* source =
            random_source(forward.outputs, forward.has_filler ? std::nullopt : fault)) {
      return fmt::format("the runs differ from {} on, which drew random numbers: {}",
                         source->module.empty() ? "the model" : source->module, kNoDropout);
    }
    if (forward.drew_unseen) {
      return fmt::format("the runs differ, but they drew random numbers: {}", kNoDropout);
    }
  }
  const auto is_off_between_ranks = [](const Judgement& it) {
    return it.finding && it.finding->cause == Cause::ReplicasDiffer;
  };
  if (root.kind == Kind::Loss && forward.loss_drew_others &&
      std::ranges::none_of(judgements, is_off_between_ranks)) {
    return "the runs differ from the loss on, for which they drew other random numbers: draw them "
           "for the whole batch from one seed, and slice, or turn them off, as --no-dropout does";
  }
  // A scalar that is off by a little fits any cause.
  const bool has_no_cause = std::ranges::all_of(judgements, [](const Judgement& judgement) {
    const auto& finding = judgement.finding;
    return !finding || finding->cause == Cause::Unknown || finding->kind != Kind::Gradient ||
           (finding->cause == Cause::Scaled && std::abs(*finding->factor - 1) < kBluntest);
  });
  if (!has_no_cause || root.cause != Cause::Unknown) return "";
  if (has_strangers) return "the runs differ, which the weights that were not checked may explain";
  if (forward.has_inexact_inputs && root.error < kMostMagnified * kAnyOrder) {
    return fmt::format(
        "{} differs by {:.1e}, but the model's inputs already differ by rounding: compute them in "
        "a module, so that --float64 measures that",
        subject_of(root), root.error);
  }
  const double explained =
      root.kind == Kind::Gradient ? forward.flips_in_backward : forward.flips_in_forward;
  if (root.error > explained) return "";
  return fmt::format(
      "{} differs by {:.1e}, as it would where rounding has put a value on the other side of a "
      "ReLU, a top-k, a max pool, a quantiser's step or another jump: record the candidate with "
      "--float64 too, and compare it with the float64 run",
      subject_of(root), root.error);
}

/// Recordings cannot be run again to sample more noise, so a near miss is no proof.
std::string doubt_about_noise(const Judgements& judgements, bool is_uncalibrated) {
  constexpr double kBlunt = 1e-2;
  constexpr double kClearExcess = 4;
  /// Some times the rounding of TF32, which a run in fp32 does not show that it uses.
  constexpr double kTf32 = 16.0 / 2048;
  const Finding& root = *root_of(judgements);
  const auto is_drowned = [](const Judgement& it) {
    return it.measurement.kind != Kind::Gradient ||
           (it.below_noise && (it.passed() || it.finding->cause == Cause::Unknown));
  };
  if ((root.kind == Kind::Gradient || root.kind == Kind::Loss) &&
      std::ranges::all_of(judgements, is_drowned))
    return fmt::format("{} differs, but {}", subject_of(root), kAllZero);
  const auto all = [&](const auto& holds) {
    return std::ranges::all_of(judgements, [&](const Judgement& judgement) {
      const auto& finding = judgement.finding;
      return !finding || (finding->kind != Kind::Input && finding->kind != Kind::Tensor &&
                          holds(*finding, judgement));
    });
  };
  if (all([](const Finding& finding, const Judgement&) {
        // Rounding in a number that scales all gradients, such as their norm, fits that cause.
        const bool may_be_rounding = finding.cause == Cause::Unknown ||
                                     (finding.cause == Cause::Scaled && finding.error < kTf32);
        return may_be_rounding && finding.error < kClearExcess * finding.allowed;
      })) {
    return fmt::format(
        "{} is off by {:.2g}, or {:.2f} times what is allowed, which is too near the rounding "
        "noise to be sure of. rankwise check can tell",
        subject_of(root), root.error, root.error / root.allowed);
  }
  const bool begins_near = root.kind == Kind::Gradient && root.allowed > kBlunt &&
                           root.error < kClearExcess * root.allowed;
  if (is_uncalibrated && all([&](const Finding& finding, const Judgement& judgement) {
        return finding.cause == Cause::Unknown &&
               (finding.error < kTf32 || judgement.below_noise || begins_near);
      })) {
    return fmt::format(
        "{} is off by {:.2g}, as it may be by TF32, a narrow kernel or terms that cancel. Measure "
        "the noise with --calibrate or, for a program in fp64, with rankwise check",
        subject_of(root), root.error);
  }
  return "";
}

}  // namespace

StepOutcome assign_blame(Forward forward, Judgements gradients, bool has_strangers,
                         bool is_uncalibrated) {
  const Finding* first_gradient = root_of(gradients);
  const bool loss_differs = forward.loss && !forward.loss->passed();
  std::optional<size_t> fault = first_fault(forward.outputs, loss_differs);
  // Under a loss such as a plain sum, a wrong output leaves every gradient right.
  const bool is_output_wrong = forward.is_loss_blind && output_is_wrong(forward.outputs);
  const Output* suspect = fault && may_be_hidden(forward) ? &forward.outputs[*fault] : nullptr;
  if (first_gradient == nullptr && (!is_output_wrong || forward.may_differ_idly)) fault.reset();
  // A gradient that is a multiple or a term of the reference's comes from a right forward.
  const bool begins_in_forward = fault || (first_gradient && is_unexplained(*first_gradient));

  StepOutcome outcome;
  const auto take = [&](Judgement& judgement, bool counts) {
    if (judgement.passed() || counts) {
      outcome.judgements.push_back(std::move(judgement));
    } else if (first_gradient == nullptr) {
      outcome.unaligned.push_back(judgement.finding->name);
    }
  };
  for (Judgement& input : forward.inputs) take(input, begins_in_forward);
  for (size_t i = 0; i < forward.outputs.size(); ++i) {
    Output& output = forward.outputs[i];
    if (output.match == Match::Absent) continue;
    const bool counts = fault && i >= *fault && !is_made_good(forward.outputs, i);
    take(output.of_sum && fault != i ? *output.of_sum : *output.judgement, counts);
  }
  for (Judgement& named : forward.named) take(named, true);
  if (forward.loss) take(*forward.loss, begins_in_forward);
  std::ranges::move(gradients, std::back_inserter(outcome.judgements));

  if (root_of(outcome.judgements) != nullptr) {
    const Judgements evidence = without_local_inputs(outcome.judgements);
    outcome.doubt = doubt_about(forward, evidence, fault, begins_in_forward, has_strangers);
    if (outcome.doubt.empty()) outcome.doubt = doubt_about_noise(evidence, is_uncalibrated);
  } else if (suspect != nullptr) {
    outcome.doubt = fmt::format(
        "the output of {} differs, and no gradient does. The loss may hide that, as a plain sum "
        "or a softmax hides an offset. If it is meant, record with --no-activations",
        suspect->module.empty() ? "the model" : suspect->module);
  } else if (forward.twin_drew_others) {
    outcome.doubt = fmt::format(
        "the calibration run drew other random numbers than the reference: {}", kNoDropout);
  }
  return outcome;
}

}  // namespace rankwise::recording
