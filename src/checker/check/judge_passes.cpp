#include <fmt/format.h>
#include <algorithm>
#include <cmath>

#include "checker/check/data_faults.h"
#include "checker/check/draws.h"
#include "checker/check/mistakes.h"
#include "checker/check/scaled_rate.h"
#include "common/weights/names.h"

namespace rankwise::check {
namespace {

/// An error of fewer allowances than this, with no cause that fits, may be bad luck in the sample.
constexpr double kClearExcess = 4;
/// Of the jump that moving the weights by some ulps has shown.
constexpr double kJumpMultiple = 3;

using Judgements = std::vector<Judgement>;

std::vector<Doubt> doubts_in(const RunComparison& runs, int step, const Forward& forward,
                             const std::vector<Gradient>& gradients) {
  std::vector<Doubt> doubts = runs.doubts;
  const auto is_drowned = [](const Gradient& it) { return it.noise.dominates(); };
  if (!gradients.empty() && std::ranges::all_of(gradients, is_drowned) && !forward.first_wrong)
    doubts.push_back({std::string(kAllZero)});
  const DataPlan& data = runs.guide.data;
  if (const auto found = data.doubts.find(step); found != data.doubts.end())
    doubts.push_back(found->second);
  if (data.padded_steps.contains(step) && forward.may_read_padding) {
    doubts.push_back(
        {"the ranks' batches were padded at the end to be joined, and the model may "
         "read that padding. Pad them to one length",
         Proof::Gradient});
  }
  if (data.replacements.empty() && !runs.candidate().all(Role::Draw, step).empty() &&
      has_repeated_rows(runs.guide.probe, step)) {
    doubts.push_back(
        {"some rows of the batch have the same inputs, and may have got each other's "
         "dropout masks. Set dropout to 0 for the check"});
  }
  for (const Entry* fact : runs.reference().facts("doubt")) {
    const bool is_of_data = fact->is("is_of_data");
    if (fact->step != step || (is_of_data && data.replacements.empty())) continue;
    const Proof proof = is_of_data ? Proof::Gradient : Proof::Forward;
    doubts.push_back({fact->fields.at("text"), fact->is("is_firm") ? Proof::None : proof});
  }
  const Entry* first_input = runs.candidate().find(Role::Input, step, 0, "0");
  for (const Entry* fact : runs.reference().facts("time_first")) {
    if (fact->step != step || data.replacements.empty() || first_input == nullptr ||
        fact->fields.at("rows") == first_input->shape().at(0))
      continue;
    doubts.push_back(
        {fmt::format("the ranks' batches were joined along their first dimension, which {} takes "
                     "for time. Take them from a DataLoader, with the examples first, or give both "
                     "runs the same global batch",
                     fact->fields.at("module").get<std::string>())});
  }
  for (const Entry* fact : runs.reference().facts("noisy_gradients")) {
    if (fact->step == step) doubts.push_back({fact->fields.at("text")});
  }
  const auto is_averaged = [&](const WholeTensor& whole) {
    return runs.guide.is_reduced_late(whole, step);
  };
  if (std::ranges::any_of(runs.guide.map.tensors, is_averaged)) {
    doubts.push_back(
        {"the run reduces them in its update or after it, and was taken to average them"});
  }
  const auto scalars = [&](const RunLog& run, int rank) {
    const Entry* fact = run.find(Role::Fact, step, rank, "scalars");
    return fact == nullptr ? nlohmann::json::object() : fact->fields.at("by_line");
  };
  for (int rank = 0; rank < runs.candidate().world(); ++rank) {
    const nlohmann::json theirs = scalars(runs.candidate(), rank);
    const nlohmann::json own = scalars(runs.reference(), 0);
    for (const auto& [line, values] : own.items()) {
      if (theirs.value(line, values) == values) continue;
      doubts.push_back(
          {fmt::format("the random number drawn at {} is not the reference's on rank "
                       "{}. Draw one for each row, as a tensor, or from one seed",
                       line, rank)});
    }
  }
  return doubts;
}

/// Noise that was not followed differs in the calibration run too, and would pass for rounding.
void doubt_noisy_gradients(RunComparison& runs, int step, const Judgements& judgements) {
  const auto is_blunt = [&](const Judgement& it) {
    return !it.below_noise && it.measurement.allowed > inexact_update(runs.precision);
  };
  for (const Entry* fact : runs.reference().facts("noisy_gradients")) {
    if (fact->step == step && std::ranges::any_of(judgements, is_blunt))
      runs.checker.inconclusive(fact->fields.at("text"));
  }
}

/// Whether some gradient shows that both runs made the same pass. A second head's says nothing of
/// an output that differs, and a bias's may only count signs.
bool has_fitting_gradient(const Forward& forward, const std::vector<Gradient>& gradients,
                          const Judgements& judgements) {
  const auto fits = [&](const Gradient& gradient) {
    const auto it = std::ranges::find(judgements, without_wrappers(gradient.own->name),
                                      [](const Judgement& of) { return of.measurement.name; });
    return gradient.whole->shape().size() > 1 && !it->below_noise && it->measurement.allowed > 0 &&
           it->measurement.allowed < kBluntest &&
           (it->passed() || it->finding->cause == Cause::Scaled);
  };
  return !forward.first_wrong && std::ranges::any_of(gradients, fits);
}

/// The first doubt that the step's own results do not lift.
std::string standing_doubt(const std::vector<Doubt>& doubts, const Forward& forward,
                           bool some_gradient_fits) {
  for (const Doubt& doubt : doubts) {
    const bool is_lifted =
        (doubt.lifted_by != Proof::None && some_gradient_fits) ||
        (doubt.lifted_by == Proof::Forward && (forward.is_right || forward.is_before_guesses));
    if (!is_lifted) return doubt.text;
  }
  return "";
}

/// Why a finding may be no fault, if it may.
std::string excuse_for(const std::vector<Gradient>& gradients, const Finding& finding,
                       const std::string& doubt) {
  if (finding.cause == Cause::Unreduced) return "";
  const bool is_marginal = finding.error < kClearExcess * finding.allowed;
  // Replicas that are each near enough can only have been held to the same bits.
  if (finding.cause == Cause::ReplicasDiffer && (!is_marginal || finding.error <= finding.allowed))
    return "";
  if (!doubt.empty()) return doubt;
  if (is_marginal) return std::string(kNearTheNoise);
  const auto jumps = [&](const Gradient& gradient) {
    return (finding.kind == Kind::GradNorm ||
            without_wrappers(gradient.own->name) == finding.name) &&
           finding.error * gradient.noise.norm <= kJumpMultiple * gradient.jump &&
           gradient.jump > allowance_of(gradient);
  };
  if (std::ranges::none_of(gradients, jumps)) return "";
  return "the reference's own leaps as far when its weights move by a few ulps, as at a ReLU's "
         "kink, a top-k's cut or a quantiser's step. Check a smaller batch";
}

/// Notes where the optimizers got other bits than the reference's is given.
void note_if_inexact(RunComparison& runs, const Gradient& gradient, const Judgement& judgement) {
  const int step = gradient.own->step;
  const Entries entries = runs.guide.map.entries(*gradient.whole, Role::Gradient, step);
  const auto is_inexact = [&](const Entry* entry) {
    return entry->scale() != entries[0]->scale() || (entry->shard() && entry->shard()->term > 0);
  };
  if (judgement.passed() &&
      (judgement.replicas_differ || std::ranges::any_of(entries, is_inexact) ||
       (!entries.empty() && runs.guide.is_reduced_late(*gradient.whole, step)))) {
    for (const Entry* span : gradient.spans)
      runs.inexact[runs.guide.map.find(span->rank, span->name)] = gradient.noise;
  }
}

/// Ranks that scale their losses differently mix those scales in every sum between them.
void explain_by_loss_scales(const RunComparison& runs, Finding& finding) {
  Entries scales = runs.candidate().facts("loss_scale");
  std::erase_if(scales, [&](const Entry* fact) { return fact->step != finding.step; });
  const auto scale = [](const Entry* fact) { return fact->fields.at("scale").get<double>(); };
  const auto other = std::ranges::find_if(scales, [&](const Entry* fact) {
    return fact->rank != scales[0]->rank && scale(fact) != scale(scales[0]);
  });
  if (other == scales.end() || !finding.mistake.empty()) return;
  finding.mistake = "loss_scale";
  finding.detail += fmt::format(
      ": rank {} scales its loss by {}, and rank {} by {}. Start all at one scale, and share the "
      "overflow flag",
      scales[0]->rank, scale(scales[0]), (*other)->rank, scale(*other));
}

/// Clipping by hand turns one wrong gradient into a factor on all. That one goes first.
void put_shared_factor_last(Judgements& judgements) {
  const auto factor = [](const Judgement& it) {
    return it.finding ? it.finding->factor.value_or(NAN) : NAN;
  };
  for (const Judgement& judgement : judgements) {
    const auto is_other = [&, shared = factor(judgement)](const Judgement& it) {
      return !(std::abs(factor(it) / shared - 1) <= it.measurement.allowed);
    };
    if (2 * std::ranges::count_if(judgements, is_other) >= std::ssize(judgements)) continue;
    std::ranges::stable_partition(judgements, is_other);
    return;
  }
}

/// What all the gradients are of their references, if they have that in common.
std::optional<double> shared_factor(const Judgements& judgements) {
  std::optional<double> shared;
  for (const Judgement& judgement : judgements) {
    if (judgement.below_noise) continue;
    const double factor = judgement.passed() ? 1 : judgement.finding->factor.value_or(NAN);
    if (!(std::abs(factor / shared.value_or(factor) - 1) <= 2 * judgement.measurement.allowed))
      return std::nullopt;
    shared = shared.value_or(factor);
  }
  return shared;
}

Judgement other_data(const RunComparison& runs, int step) {
  const bool is_resumed = runs.reference().header().at("skipped_steps") > 0;
  return failure({step, Kind::Input, "batch"}, Cause::Unknown,
                 is_resumed ? "is not the one that the unbroken run has at this step"
                            : "is not the reference's, although the first step's was");
}

/// Adds a mistake that was found directly. Returns whether it ends the check.
bool report(RunComparison& runs, std::optional<Judgement> judgement) {
  if (!judgement) return false;
  const std::string mistake = judgement->finding->mistake;
  if (runs.accepts(mistake)) {
    runs.checker.note(fmt::format("the run has the accepted mistake {}", mistake));
  } else {
    runs.checker.add(std::move(*judgement));
  }
  return !runs.accepts(mistake);
}

/// Names the mistake in the first finding or, if the user means it, judges the gradients by it.
void apply(RunComparison& runs, SplitTest test, Judgements& judgements) {
  if (runs.accepts(test.mistake)) {
    runs.checker.note(
        fmt::format("with the accepted mistake {}, gradients were held to the mean "
                    "of the reference's on each rank's rows",
                    test.mistake));
    runs.has_other_passes = true;
    std::erase_if(judgements, [](const Judgement& it) {
      return !it.finding ||
             (it.finding->cause != Cause::ReplicasDiffer && it.finding->cause != Cause::Unreduced);
    });
    if (judgements.empty()) judgements = std::move(test.judgements);
  } else if (const auto factor = shared_factor(test.judgements)) {
    Finding& first = *std::ranges::find(judgements, false, &Judgement::passed)->finding;
    first.mistake = test.mistake;
    first.detail += fmt::format(
        ": {}{}. {}", test.explanation,
        *factor == 1 ? "" : fmt::format(", and their mean is multiplied by {:.4g}", *factor),
        test.remedy);
  }
}

}  // namespace

void judge_passes(RunComparison& runs, int step) {
  if (report(runs, find_wrong_recomputation(runs, step)) ||
      report(runs, find_local_constants(runs, step)))
    return;

  const std::vector<Gradient> gradients = gradients_of(runs, step);
  Judgements judgements;
  for (const Gradient& gradient : gradients)
    note_if_inexact(runs, gradient, judgements.emplace_back(judge_gradient(runs, gradient)));
  std::ranges::move(find_extra_gradients(runs, step), std::back_inserter(judgements));
  // Other data that changes no gradient is not trained on, as in a validation without no_grad.
  if (runs.guide.data.steps_with_other_data.contains(step) &&
      !std::ranges::all_of(judgements, &Judgement::passed))
    return runs.checker.add(other_data(runs, step));
  if (const auto factor = shared_factor(judgements);
      factor && is_divided_out(runs, gradients, *factor)) {
    runs.has_other_path = true;
    return runs.checker.inconclusive(fmt::format(
        "step {}: the gradients are {:.4g} times the reference's, and the rate is lower by as "
        "much, which may be meant. To check on, average the gradients at the reference's rate",
        step, *factor));
  }
  put_shared_factor_last(judgements);
  if (auto clipping = judge_clipping(runs, gradients)) {
    if (clipping->finding && std::ranges::all_of(judgements, &Judgement::passed))
      clipping->finding->mistake = "clipping";
    judgements.push_back(std::move(*clipping));
  }

  doubt_noisy_gradients(runs, step, judgements);
  const bool all_pass = std::ranges::all_of(judgements, &Judgement::passed);
  Forward forward = all_pass ? Forward{} : judge_forward(runs, step);
  const std::string doubt = standing_doubt(doubts_in(runs, step, forward, gradients), forward,
                                           has_fitting_gradient(forward, gradients, judgements));
  runs.has_other_passes = !doubt.empty();
  const auto is_excused = [&](const Judgement& judgement) {
    return judgement.finding && !excuse_for(gradients, *judgement.finding, doubt).empty();
  };
  const auto is_fault = [&](const Judgement& it) { return !it.passed() && !is_excused(it); };
  const auto first = std::ranges::find(judgements, false, &Judgement::passed);
  if (std::ranges::any_of(judgements, is_fault) && doubt.empty()) {
    auto split = test_split(runs, gradients, forward);
    if (forward.first_wrong) judgements.insert(judgements.begin(), std::move(*forward.first_wrong));
    if (split) apply(runs, std::move(*split), judgements);
    const auto root = std::ranges::find(judgements, false, &Judgement::passed);
    if (root != judgements.end()) explain_by_loss_scales(runs, *root->finding);
  } else if (!all_pass) {
    const Finding& finding = *first->finding;
    if (std::ranges::none_of(judgements, is_fault)) {
      runs.checker.inconclusive(
          doubt.empty() ? fmt::format("step {}: the gradient of {} is off by {:.2g}, where {:.2g} "
                                      "is allowed, but {}",
                                      step, finding.name, finding.error, finding.allowed,
                                      excuse_for(gradients, finding, doubt))
                        : "the gradients differ, but " + doubt);
    }
    runs.has_other_path = std::ranges::any_of(judgements, [&](const Judgement& it) {
      return is_excused(it) && it.finding->cause == Cause::Missing;
    });
    std::erase_if(judgements, is_excused);
  }
  // Where ranks repeat each other, that is also why their gradients are not the reference's.
  if (auto duplicated = find_duplicated_data(runs, step)) {
    const Entry* fact = runs.candidate().find(Role::Fact, step, 0, "step");
    if (all_pass && fact != nullptr && fact->is("is_isolated")) {
      runs.checker.note("the ranks exchange nothing, and each repeats the whole computation");
    } else {
      report(runs, std::move(duplicated));
    }
  }
  for (Judgement& judgement : judgements) runs.checker.add(std::move(judgement));
  // Where gradients differ under a doubt, the draws may have been paired wrongly.
  if (!runs.checker.diverged() && (all_pass || doubt.empty())) judge_draws(runs, step);
  if (runs.checker.diverged()) return;
  doubt_local_statistics(runs, step);
  doubt_drawn_data(runs, step);
}

}  // namespace rankwise::check
