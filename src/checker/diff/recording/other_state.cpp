#include "checker/diff/recording/other_state.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "checker/diff/recording/carried.h"
#include "checker/judge/tiling.h"

namespace rankwise::recording {
namespace {

constexpr const char* kOfRounding = "its gradient is zero but for rounding";

std::set<std::string> slots_of(const Pairing& pairing, const Weight& weight, int step) {
  std::set<std::string> slots;
  const auto add = [&](const Run& run, const Entry& initial) {
    for (const Entry* entry : run.all(Role::State, step, initial.rank, initial.name))
      slots.insert(entry->slot);
  };
  add(pairing.reference, *weight.reference);
  for (const Holding& holding : weight.holdings) add(pairing.candidate, *holding.initial);
  return slots;
}

/// Optimizers of two classes may keep different things under one name.
bool has_other_optimizer(const Pairing& pairing, const Weight& weight, const Entry& gradient) {
  const Entries steppers =
      assemble(pairing.candidate, weight, Role::Gradient, gradient.step, "", true).entries;
  return gradient.optimizer && std::ranges::any_of(steppers, [&](const Entry* stepper) {
           return stepper->optimizer &&
                  stepper->optimizer->algorithm != gradient.optimizer->algorithm;
         });
}

/// Rounding may flip an eigenvector, as of SOAP or GaLore, and the update undoes that.
bool may_be_in_another_basis(const CarriedOutcome& outcome, const Carried& state,
                             const TensorView& expected) {
  const auto& finding = outcome.judgement.finding;
  return finding && finding->cause == Cause::Unknown && !outcome.is_replayed &&
         expected.shape.size() > 1 &&
         std::abs(norm_of(Tiling(state.after).read_all()) - norm_of(expected)) <= outcome.allowed &&
         finding->error > kBluntest;
}

std::optional<Judgement> judge_slot(const Pairing& pairing, const Weight& weight, int step,
                                    const std::string& slot) {
  const Run& reference = pairing.reference;
  const std::string name = child_of(reference.bare(weight.name()), slot);
  const auto unchecked = [&](const char* why) {
    pairing.checker.unchecked(name, why);
    return std::nullopt;
  };
  const Entry* entry = reference.find(Role::State, step, 0, weight.name(), slot);
  if (entry == nullptr) return unchecked("it was not found in the reference");
  Carried state{.subject = {step, Kind::State, child_of(weight.name(), slot)},
                .entry = *entry,
                .after = assemble(pairing.candidate, weight, Role::State, step, slot).tensor,
                .sources = {&weight}};
  if (Tiling(state.after).gap() != nullptr || state.after.shape != entry->shape)
    return unchecked("it was not found in the candidate");
  if (!is_floating(entry->dtype)) return unchecked("it is quantised");
  const Entry* gradient = reference.find(Role::Gradient, step, 0, weight.name());
  if (gradient != nullptr) {
    if (has_other_optimizer(pairing, weight, *gradient))
      return unchecked("the runs' optimizers are of different classes");
    if (const double norm = norm_of(reference.values(*gradient)); norm > 0) {
      if (pairing.allowances.is_noise(*gradient)) return unchecked(kOfRounding);
      // A square has twice the error.
      state.gradient_allowance = 2 * pairing.allowances.gradient_rule(*gradient).allowed / norm;
    }
  }
  if (const Entry* before = reference.find(Role::State, step - 1, 0, weight.name(), slot))
    state.reference_before = reference.values(*before);
  const Tiling before(assemble(pairing.candidate, weight, Role::State, step - 1, slot).tensor);
  if (before.gap() == nullptr) state.before = before.read_all();

  const bool rests = state.before && state.reference_before &&
                     identical(*state.reference_before, reference.values(*entry));
  if (rests && judge({}, state.after, *state.before, {}).passed()) return std::nullopt;

  CarriedOutcome outcome = judge_carried(pairing, state);
  const bool is_of_rounding = pairing.allowances.parted_by_rounding.contains(weight.name()) ||
                              (gradient != nullptr && pairing.allowances.is_noise(*gradient));
  if (!outcome.judgement.passed() && is_of_rounding) return unchecked(kOfRounding);
  if (may_be_in_another_basis(outcome, state, reference.values(*entry)))
    return unchecked("it differs but has the reference's norm, as in a basis of eigenvectors");
  if (outcome.may_be_drift) return unchecked(kDrifted);
  list_if_blunt(pairing, name, outcome.judgement, state.reference_before, reference.values(*entry));
  return std::move(outcome.judgement);
}

}  // namespace

Judgements judge_other_state(const Pairing& pairing, const Weight& weight, int step,
                             const Judgements& replayed) {
  Judgements judgements;
  for (const std::string& slot : slots_of(pairing, weight, step)) {
    const auto is_of_slot = [&](const Judgement& judgement) {
      return judgement.measurement.name == child_of(weight.name(), slot);
    };
    if (std::ranges::any_of(replayed, is_of_slot)) continue;
    if (auto judgement = judge_slot(pairing, weight, step, slot))
      judgements.push_back(std::move(*judgement));
  }
  return judgements;
}

}  // namespace rankwise::recording
