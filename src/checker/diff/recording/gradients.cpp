#include "checker/diff/recording/gradients.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <set>

#include "checker/diff/recording/clips.h"
#include "checker/diff/recording/update.h"
#include "checker/diff/recording/updates.h"
#include "checker/judge/tiling.h"

namespace rankwise::recording {
namespace {

std::optional<Judgement> judge_gradient(const Pairing& pairing, const Weight& weight,
                                        const Entry& entry, double slack) {
  const Subject subject{entry.step, Kind::Gradient, entry.name};
  const TensorView reference = pairing.reference.values(entry);
  Rule rule = pairing.allowances.gradient_rule(entry);
  rule.identical_replicas = pairing.candidate.is_deterministic();
  if (slack > 0) rule.allowed += slack * norm_of(reference);
  if (reference.numel() == 0) return std::nullopt;
  const auto not_checked = [&](std::string_view reason) {
    if (entry.role == Role::Gradient) {
      pairing.checker.inconclusive(fmt::format("some gradients were not checked, as {}", reason));
    }
    return std::nullopt;
  };
  Assembly held = assemble(pairing.candidate, weight, entry.role, entry.step, entry.slot);
  if (held.is_misshapen) return not_checked("they are not placed as their weights are");
  const bool has_gap = Tiling(held.tensor).gap() != nullptr;
  // A program may clip some gradients by torch's functions, and the rest by hand.
  if (entry.role == Role::Unclipped && has_gap) {
    const Assembly later = assemble(pairing.candidate, weight, Role::Gradient, entry.step);
    if (Tiling(later.tensor).gap() == nullptr) return std::nullopt;
  }
  if (has_gap && norm_of(reference) == 0 && held.entries.empty()) return std::nullopt;

  Judgement judgement =
      held.entries.empty() && reference.numel() > 0
          ? failure(subject, Cause::Missing, "is in the reference, but on no rank")
          : judge(subject, held.tensor, reference, rule);
  if (judgement.passed() && judgement.replicas_differ)
    pairing.allowances.inexact.insert(entry.name);
  if (judgement.passed()) return judgement;
  if (pairing.has_strangers && entry.optimizer &&
      std::ranges::none_of(held.entries, [](const Entry* e) { return e->optimizer.has_value(); })) {
    return not_checked("the optimizer steps other tensors than the model's weights");
  }
  // Where each weight is stepped by one rank, only that rank needs its gradient reduced.
  const Assembly owned =
      assemble(pairing.candidate, weight, entry.role, entry.step, entry.slot, true);
  if (owned.entries.size() < held.entries.size()) {
    if (Judgement again = judge(subject, owned.tensor, reference, rule); again.passed()) {
      return again;
    }
  }
  return judgement;
}

/// `slack` is allowed beyond the noise, relative.
Judgements judge_role(const Pairing& pairing, Role role, int step, double slack = 0) {
  std::map<std::string, const Weight*> waiting;
  for (const Weight& weight : pairing.weights) waiting[weight.name()] = &weight;
  Judgements judgements;
  for (const Entry* first : pairing.reference.all(role, step)) {
    const auto weight = waiting.extract(first->name);
    if (weight.empty()) {
      if (pairing.reference.find(Role::Weight, 0, 0, first->name) == nullptr &&
          !ignores(pairing.rules, pairing.reference, first->name)) {
        pairing.checker.inconclusive(
            "some gradients were not checked, as their initial weights were not recorded");
      }
      continue;
    }
    if (is_idle(pairing, *weight.mapped(), step)) {
      pairing.checker.unchecked("the gradient of " + pairing.reference.bare(first->name),
                                "no optimizer took it in some steps");
      continue;
    }
    const Entry& entry = *pairing.reference.find(role, step, 0, first->name);
    if (auto judgement = judge_gradient(pairing, *weight.mapped(), entry, slack)) {
      judgements.push_back(std::move(*judgement));
    }
  }
  // With an optimizer, a gradient that only the candidate has is judged with the update.
  if (role != Role::Gradient || judgements.empty() || has_optimizer(pairing.reference, step)) {
    return judgements;
  }
  for (const auto& [name, weight] : waiting) {
    const Assembly held = assemble(pairing.candidate, *weight, role, step);
    if (held.is_zero()) continue;
    judgements.push_back(failure({step, Kind::Gradient, name}, Cause::Missing,
                                 "is in the candidate, but not in the reference",
                                 ranks_of(held.entries)));
  }
  return judgements;
}

/// Those that a weight's other optimizers took, before its last.
Judgements judge_earlier_turns(const Pairing& pairing, int step, double slack) {
  Judgements judgements;
  for (const Entry* entry : pairing.reference.all(Role::Gradient, step)) {
    if (entry->slot.empty()) continue;
    const auto weight = std::ranges::find(pairing.weights, entry->name, &Weight::name);
    if (weight == pairing.weights.end()) continue;
    pairing.checker.unchecked("the settings and state of all but a weight's last optimizer",
                              "several step it in one step; their gradients are compared");
    if (auto judgement = judge_gradient(pairing, *weight, *entry, slack)) {
      if (judgement->finding)
        judgement->finding->detail +=
            fmt::format(" (at its optimizer {} in this step)", entry->slot);
      judgements.push_back(std::move(*judgement));
    }
  }
  return judgements;
}

/// Whether a gradient that differs where it is clipped is clearly nearer at the optimizer.
bool is_made_good(const Judgement& unclipped, const Judgements& final) {
  return !unclipped.passed() && std::ranges::none_of(final, [&](const Judgement& it) {
    return it.measurement.name == unclipped.measurement.name &&
           2 * it.measurement.error > unclipped.measurement.error;
  });
}

/// A program may reduce the gradients of its master weights, and leave the model's as they are.
void drop_copies_of_masters(const Pairing& pairing, int step, Judgements& judgements) {
  const auto entry = [&](const Judgement& it) {
    return pairing.reference.find(Role::Gradient, step, 0, it.measurement.name);
  };
  std::set<Shape> of_masters;
  for (const Judgement& judgement : judgements) {
    const Entry* gradient = entry(judgement);
    if (gradient == nullptr || !is_loose(gradient)) continue;
    if (!judgement.passed()) return;
    of_masters.insert(gradient->shape);
  }
  std::erase_if(judgements, [&](const Judgement& it) {
    const Entry* gradient = entry(it);
    if (it.passed() || !gradient || gradient->optimizer || !of_masters.contains(gradient->shape))
      return false;
    pairing.checker.unchecked("the gradient of " + pairing.reference.bare(gradient->name),
                              "it differs, but the optimizer takes that of a master weight");
    return true;
  });
}

}  // namespace

Judgements judge_gradients(const Pairing& pairing, int step) {
  Judgements judgements = judge_role(pairing, Role::Unclipped, step);
  Norms norms = judge_norms(pairing, step);
  const double slack = norms.share_limits ? 0
                                          : std::max(guard_share_in(pairing.reference, step),
                                                     guard_share_in(pairing.candidate, step));
  if (!norms.share_limits && !bites(pairing.reference, step)) {
    pairing.checker.unchecked("the gradient clipping",
                              "the runs do not clip alike, which shows only where a clip bites");
  }
  if (!norms.share_limits && (bites(pairing.reference, step) || bites(pairing.candidate, step)))
    list_scale_before_clipping(pairing.checker);
  Judgements final = judge_earlier_turns(pairing, step, slack);
  std::ranges::move(judge_role(pairing, Role::Gradient, step, slack), std::back_inserter(final));
  drop_copies_of_masters(pairing, step, final);
  // Gradients on their way to the optimizer may be scaled or partial. But the same clip of another
  // norm is a fault even where it hides itself.
  const bool is_clipped_wrongly = norms.share_limits && root_of(norms.judgements) != nullptr;
  if (root_of(final) == nullptr && !is_clipped_wrongly) {
    const auto failed = [](const Judgement& judgement) { return !judgement.passed(); };
    const auto is_mended = [&](const Judgement& it) { return is_made_good(it, final); };
    if (root_of(norms.judgements) != nullptr) {
      pairing.checker.unchecked("the gradient norm of a clip with another limit",
                                "it is not the reference's, which shows only where the clip bites");
    }
    if (std::erase_if(judgements, is_mended) + std::erase_if(norms.judgements, failed) > 0) {
      pairing.checker.note(
          "gradients were scaled or partial where they were clipped, and right at the optimizer");
    }
  }
  for (Judgement& judgement : judgements) {
    if (judgement.finding && judgement.finding->cause == Cause::Unreduced && !root_of(final))
      judgement.finding->detail += " before the clip, and comes only after it";
  }
  if (!judgements.empty()) {
    for (Judgement& judgement : final) {
      if (judgement.finding) judgement.finding->detail += " (after clipping)";
    }
  }
  std::ranges::move(norms.judgements, std::back_inserter(judgements));
  std::ranges::move(final, std::back_inserter(judgements));
  return judgements;
}

}  // namespace rankwise::recording
