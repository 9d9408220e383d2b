#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include <ranges>

#include "checker/check/data_faults.h"
#include "checker/check/doubts.h"
#include "checker/check/duplicated_data.h"
#include "checker/check/ingredients.h"
#include "checker/check/late_reduction.h"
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

/// Whether one rank has the right gradients, and all have the same weights after the step.
bool is_overwritten(const RunComparison& runs, const std::vector<Gradient>& gradients,
                    const Judgements& judgements) {
  const auto steps_for_all = [&](int rank) {
    return std::ranges::all_of(gradients, [&](const Gradient& gradient) {
      return is_right_on(runs, gradient, rank) &&
             has_one_value(runs.guide.map, *gradient.whole, gradient.own->step);
    });
  };
  return are_all_apart(judgements) &&
         std::ranges::any_of(std::views::iota(0, runs.candidate().world()), steps_for_all);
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
  // A reference on its own data shows by itself whether each rank's part of a constant is right.
  const bool follows_data = !runs.guide.data.replacements.empty();
  if (report(runs, find_wrong_recomputation(runs, step)) ||
      (follows_data && report(runs, find_local_constants(runs, step))))
    return;

  const std::vector<Gradient> gradients = gradients_of(runs, step);
  Judgements judgements;
  for (const Gradient& gradient : gradients)
    note_if_inexact(runs, gradient, judgements.emplace_back(judge_gradient(runs, gradient)));
  std::ranges::move(find_extra_gradients(runs, step), std::back_inserter(judgements));
  // Other data that changes no gradient is not trained on, as in a validation without no_grad.
  if (!std::ranges::all_of(judgements, &Judgement::passed) &&
      ((!follows_data && report(runs, find_local_constants(runs, step))) ||
       report(runs, find_other_data(runs, step)) || report(runs, find_eval_mode(runs, step))))
    return;
  if (const auto factor = shared_factor(judgements);
      factor && is_divided_out(runs, gradients, *factor)) {
    runs.has_other_path = true;
    return runs.checker.inconclusive(fmt::format(
        "step {}: the gradients are {:.4g} times the reference's, and the rate is lower by as "
        "much, which may be meant. To check on, average the gradients at the reference's rate",
        step, *factor));
  }
  if (is_overwritten(runs, gradients, judgements)) {
    runs.has_other_path = true;
    return runs.checker.inconclusive(
        fmt::format("step {}: only some ranks have the reference's gradients, but all have the "
                    "same weights afterwards. To check on, reduce the gradients to all ranks",
                    step));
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
  const std::string doubt = standing_doubt(runs, step, forward, gradients, judgements);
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
  doubt_ingredients(runs, step);
  doubt_drawn_data(runs, step);
}

}  // namespace rankwise::check
