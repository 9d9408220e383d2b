#include "checker/check/doubts.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>

#include "checker/check/blocks.h"
#include "checker/check/draws.h"
#include "checker/check/plain_numbers.h"
#include "checker/check/strays.h"
#include "checker/judge/permutation.h"
#include "checker/judge/tiling.h"
#include "common/numeric/convert.h"
#include "common/weights/names.h"

namespace rankwise::check {
namespace {

/// A constant that is cut wrongly computes the same, until its gradient comes in another order.
void doubt_blind_cuts(RunComparison& runs) {
  if (std::ranges::none_of(runs.guide.map.tensors, &WholeTensor::is_cut_blindly)) return;
  const RunLog& calibration = runs.references.calibration;
  for (int step = calibration.first_step(); step <= calibration.last_step(); ++step) {
    for (const Gradient& gradient : gradients_of(runs, step)) {
      if (!gradient.whole->is_cut_blindly || judge_gradient(runs, gradient).passed()) continue;
      const TensorView theirs = Tiling(candidate_values(runs, gradient)).read_all();
      const TensorView own = scaled(runs.own_values(*gradient.own), gradient.own->scale());
      const double allowed = allowance_of(gradient);
      if (compare(theirs, own).distance() <= allowed ||
          compare(sorted(theirs), sorted(own)).distance() > allowed)
        continue;
      runs.doubts.push_back(
          {fmt::format("that of {} only in its order, and nothing says where this weight lies, as "
                       "its first values repeat. Say how it is split with --place",
                       without_wrappers(gradient.whole->name()))});
      return;
    }
  }
}

/// Layers that start out alike were paired in order, and the ranks may have dealt them otherwise.
void doubt_order_of_clones(RunComparison& runs) {
  if (std::ranges::none_of(runs.guide.map.tensors, &WholeTensor::is_guess)) return;
  const RunLog& calibration = runs.references.calibration;
  for (int step = calibration.first_step(); step <= calibration.last_step(); ++step) {
    const std::vector<Gradient> gradients = gradients_of(runs, step);
    for (const Gradient& gradient : gradients) {
      const auto is_its_place = [&](Gradient other) {
        const bool is_clone =
            other.whole != gradient.whole && !other.noise.dominates() &&
            other.whole->start->tensor().digest == gradient.whole->start->tensor().digest;
        other.whole = gradient.whole;
        return is_clone && judge_gradient(runs, other).passed();
      };
      if (!gradient.whole->is_guess || judge_gradient(runs, gradient).passed() ||
          std::ranges::none_of(gradients, is_its_place))
        continue;
      runs.doubts.push_back(
          {fmt::format("that of {} is another layer's that starts with the same values, and "
                       "nothing says which is which. Add a little noise to each for the check",
                       without_wrappers(gradient.whole->name()))});
      return;
    }
  }
}

/// Rows that were dealt to the reference are in a known order, unless the program mixes batches.
bool may_mistake_rows(const RunComparison& runs, int step) {
  if (runs.guide.data.replacements.empty()) return has_repeated_rows(runs.guide.probe, step);
  return std::ranges::count(runs.reference().facts("repeated_rows"), step, &Entry::step) > 0;
}

Proof proof_against(const Entry& doubt) {
  if (doubt.is("is_firm")) return Proof::None;
  if (doubt.is("has_rivals")) return Proof::Replicas;
  if (doubt.is("is_by_order")) return Proof::Cause;
  return doubt.is("is_of_data") || doubt.is("is_small") ? Proof::Gradient : Proof::Forward;
}

std::vector<Doubt> doubts_in(const RunComparison& runs, int step, const Forward& forward,
                             const std::vector<Gradient>& gradients) {
  std::vector<Doubt> doubts = runs.doubts;
  const auto is_drowned = [](const Gradient& it) { return it.noise.dominates(); };
  if (!gradients.empty() && std::ranges::all_of(gradients, is_drowned) && !forward.first_wrong)
    doubts.push_back({std::string(kAllZero)});
  if (has_uneven_steps(runs)) {
    doubts.push_back(
        {"the runs take other numbers of batches from step to step, as where the data decides "
         "which are skipped or when a step ends. Give the reference the run's global batches",
         Proof::Gradient});
  }
  const DataPlan& data = runs.guide.data;
  if (const auto found = data.doubts.find(step); found != data.doubts.end())
    doubts.push_back(found->second);
  if (auto fixed = doubt_fixed_cuts(runs.guide.probe, runs.reference(), step))
    doubts.push_back(std::move(*fixed));
  if (data.padded_steps.contains(step) && forward.may_read_padding) {
    doubts.push_back(
        {"the ranks' batches were padded at the end to be joined, and the model may "
         "read that padding. Pad them to one length",
         Proof::Gradient});
  }
  if (!runs.candidate().all(Role::Draw, step).empty() && may_mistake_rows(runs, step)) {
    doubts.push_back(
        {"some rows of the batch have the same inputs, and may have got each other's "
         "dropout masks. Set dropout to 0 for the check"});
  }
  for (const Entry* fact : runs.reference().facts("doubt")) {
    if (fact->step != step || (fact->is("is_of_data") && data.replacements.empty())) continue;
    doubts.push_back({fact->fields.at("text"), proof_against(*fact)});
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
  if (data.doubts_if_interleaved.contains(step) &&
      std::ranges::count(runs.reference().facts("interleaved"), step, &Entry::step) > 0) {
    doubts.push_back({data.doubts_if_interleaved.at(step), Proof::Gradient});
  }
  for (const Entry* fact : runs.reference().facts("noisy_gradients")) {
    if (fact->step == step) doubts.push_back({fact->fields.at("text")});
  }
  for (const Entry* fact : runs.reference().facts("stale_anchor"))
    std::ranges::move(doubt_kept_tensor(fact->fields.at("text")), std::back_inserter(doubts));
  const auto is_averaged = [&](const WholeTensor& whole) {
    return runs.guide.is_reduced_late(whole, step);
  };
  if (std::ranges::any_of(runs.guide.map.tensors, is_averaged)) {
    doubts.push_back(
        {"the run reduces them in its update or after it, and was taken to average them"});
  }
  std::ranges::move(doubts_about_numbers(runs, step), std::back_inserter(doubts));
  std::ranges::move(doubts_about_strays(runs.guide, step), std::back_inserter(doubts));
  return doubts;
}

const Judgement& judgement_of(const Gradient& gradient, const std::vector<Judgement>& judgements) {
  return *std::ranges::find(judgements, without_wrappers(gradient.own->name),
                            [](const Judgement& of) { return of.measurement.name; });
}

/// No run depends on how its ranks are numbered. A reference that does was not followed fairly,
/// whatever the reason.
bool shifts_with_order(const Gradient& gradient, const Judgement& judgement) {
  constexpr double kOfTheError = 0.1;
  return judgement.finding && gradient.shift > allowance_of(gradient) &&
         gradient.shift > kOfTheError * judgement.finding->error * gradient.noise.norm;
}

/// Whether some gradient shows that both runs made the same pass. A second head's says nothing of
/// an output that differs, and a bias's may only count signs.
bool has_fitting_gradient(const Forward& forward, const std::vector<Gradient>& gradients,
                          const std::vector<Judgement>& judgements) {
  const auto fits = [&](const Gradient& gradient) {
    const Judgement& it = judgement_of(gradient, judgements);
    return gradient.whole->shape().size() > 1 && !it.below_noise && it.measurement.allowed > 0 &&
           it.measurement.allowed < kBluntest &&
           (it.passed() || it.finding->cause == Cause::Scaled);
  };
  return !forward.first_wrong && std::ranges::any_of(gradients, fits);
}

}  // namespace

bool has_uneven_steps(const RunComparison& runs) {
  if (runs.guide.data.replica_ratio == 1) return false;
  const auto passes = [](const RunLog& run, int step) {
    return run.of_rank(Role::Input, step, 0).size();
  };
  const RunLog& run = runs.candidate();
  const RunLog& probe = runs.guide.probe;
  const int first = run.first_step();
  for (int step = first; step <= runs.reference().last_step(); ++step) {
    if (passes(runs.reference(), step) != passes(probe, step) ||
        passes(run, step) * passes(probe, first) != passes(run, first) * passes(probe, step))
      return true;
  }
  return false;
}

void doubt_pairing(RunComparison& runs) {
  doubt_blind_cuts(runs);
  doubt_order_of_clones(runs);
}

std::string standing_doubt(const RunComparison& runs, int step, const Forward& forward,
                           const std::vector<Gradient>& gradients,
                           const std::vector<Judgement>& judgements) {
  const bool some_gradient_fits = has_fitting_gradient(forward, gradients, judgements);
  const bool all_have_causes = std::ranges::none_of(judgements, [](const Judgement& it) {
    return it.finding && it.finding->cause == Cause::Unknown;
  });
  const auto holds = [&](Proof proof) {
    switch (proof) {
      case Proof::Cause:
        return forward.is_before_guesses || (all_have_causes && some_gradient_fits);
      case Proof::Gradient:
        return some_gradient_fits;
      case Proof::Replicas:
        return some_gradient_fits || std::ranges::any_of(judgements, [](const Judgement& it) {
                 return it.finding && it.replicas_differ;
               });
      case Proof::Forward:
        return some_gradient_fits || forward.is_right || forward.is_before_guesses;
      default:
        return false;
    }
  };
  for (const Doubt& doubt : doubts_in(runs, step, forward, gradients)) {
    if (!holds(doubt.lifted_by)) return doubt.text;
  }
  const auto shifts = [&](const Gradient& it) {
    return shifts_with_order(it, judgement_of(it, judgements));
  };
  return std::ranges::any_of(gradients, shifts) ? std::string(kDependsOnOrder) : "";
}

}  // namespace rankwise::check
