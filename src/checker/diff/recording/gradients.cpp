#include "checker/diff/recording/gradients.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>
#include <set>

#include "checker/diff/recording/update.h"
#include "checker/diff/recording/updates.h"
#include "checker/judge/tiling.h"
#include "common/numeric/convert.h"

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
  Assembly held = assemble(pairing.candidate, weight, entry.role, entry.step);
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
  const Assembly owned = assemble(pairing.candidate, weight, entry.role, entry.step, "", true);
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
  // With an optimizer, a gradient that only the candidate has shows in the update.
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

double value_of(const Run& run, const Entry& norm) {
  return std::pow(to_doubles(run.values(norm))[0], 1 / norm.power);
}

/// Whether the program only means to measure with a clip: its limit is out of reach, or does not
/// bite and is far above that of a later clip.
bool only_measures(const Run& run, const Entry& norm, const Entry& last) {
  constexpr double kOutOfReach = 1000;
  constexpr double kFarAbove = 20;
  if (element_count(norm.shape) != 1) return false;
  const double value = value_of(run, norm);
  return norm.limit > kOutOfReach * std::max(1.0, value) ||
         (norm.limit > value && norm.limit > kFarAbove * last.limit);
}

/// The norms by which `rank` clips.
Entries clips_of(const Run& run, int step, int rank) {
  Entries norms = run.all(Role::GradNorm, step, rank, "grad_norm");
  const Entry* last = norms.empty() ? nullptr : norms.back();
  std::erase_if(norms, [&](const Entry* norm) { return only_measures(run, *norm, *last); });
  return norms;
}

/// The most that torch's guard takes from a gradient that `run` clips.
double guard_share_in(const Run& run, int step) {
  double greatest = 0;
  for (const Entry* norm : clips_of(run, step, 0)) {
    if (element_count(norm->shape) == 1)
      greatest = std::max(greatest, clip_guard_share(value_of(run, *norm), norm->limit));
  }
  return greatest;
}

bool bites(const Run& run, int step) {
  return std::ranges::any_of(clips_of(run, step, 0), [&](const Entry* norm) {
    return element_count(norm->shape) == 1 && value_of(run, *norm) > norm->limit;
  });
}

/// Each rank's norm of clip `number`; a DTensor's partial norm is completed.
ShardedTensor norms_of(const Run& run, int step, size_t number) {
  ShardedTensor norms{.dtype = DType::Float64};
  std::map<int, double> terms;
  const Entry* partial = nullptr;
  for (int rank = 0; rank < run.world(); ++rank) {
    const Entry& entry = *clips_of(run, step, rank)[number];
    const double value = to_doubles(run.values(entry)).at(0);
    if (entry.power != 1 && entry.shard) {
      terms[entry.shard->term] = value;
      partial = &entry;
    } else {
      norms.dtype = entry.dtype;
      norms.pieces.push_back({rank, {}, view_of_doubles({value}, {})});
    }
  }
  if (partial != nullptr) {
    double sum = 0;
    for (const auto& [term, value] : terms) sum += value;
    norms.pieces.push_back(
        {partial->rank, {}, view_of_doubles({std::pow(sum, 1 / partial->power)}, {})});
  }
  return norms;
}

/// The numbers of a step's clips, by their limits and then their norms.
std::vector<size_t> clips_by_size(const Run& run, int step) {
  std::vector<std::pair<double, double>> sizes;
  for (const Entry* clip : clips_of(run, step, 0)) {
    const double norm = to_doubles(norms_of(run, step, sizes.size()).pieces[0].values)[0];
    sizes.emplace_back(clip->limit, std::isnan(norm) ? INFINITY : norm);
  }
  std::vector<size_t> numbers(sizes.size());
  std::iota(numbers.begin(), numbers.end(), 0);
  std::ranges::stable_sort(numbers, {}, [&](size_t number) { return sizes[number]; });
  return numbers;
}

/// `partners` has the number of the candidate's clip for each of the reference's.
Judgements judge_paired_norms(const Pairing& pairing, int step,
                              const std::vector<size_t>& partners) {
  const bool has_twin = pairing.twin && clips_of(*pairing.twin, step, 0).size() == partners.size();
  Judgements judgements;
  for (size_t i = 0; i < partners.size(); ++i) {
    const auto norm_in = [&](const Run& run) { return norms_of(run, step, i).pieces[0].values; };
    const TensorView reference = norm_in(pairing.reference);
    const Noise noise = pairing.allowances.noise(
        reference, has_twin ? std::optional(norm_in(*pairing.twin)) : std::nullopt);
    Rule rule = pairing.allowances.rule(noise, 1, pairing.allowances.norm_noise());
    rule.identical_replicas = false;
    const ShardedTensor ours = norms_of(pairing.candidate, step, partners[i]);
    judgements.push_back(judge({step, Kind::GradNorm, "grad_norm"}, ours, reference, rule));
  }
  return judgements;
}

struct Norms {
  Judgements judgements;
  /// The runs clip alike, so their norms must mean the same.
  bool share_limits = true;
};

Norms judge_norms(const Pairing& pairing, int step) {
  const Entries theirs = clips_of(pairing.reference, step, 0);
  if (theirs.size() < pairing.reference.all(Role::GradNorm, step).size()) {
    pairing.checker.unchecked("the gradient norm of a clip that cannot bite",
                              "it changes nothing, and a rank may measure its own part with it");
  }
  Norms norms;
  for (int rank = 0; rank < pairing.candidate.world(); ++rank) {
    const Entries ours = clips_of(pairing.candidate, step, rank);
    const auto is_scalar = [](const Entry* entry) { return element_count(entry->shape) == 1; };
    if (ours.size() != theirs.size() || !std::ranges::all_of(ours, is_scalar) ||
        !std::ranges::all_of(theirs, is_scalar)) {
      return {.share_limits = false};
    }
    norms.share_limits &=
        std::ranges::is_permutation(ours, theirs, {}, &Entry::limit, &Entry::limit);
  }
  const std::vector<size_t> own = clips_by_size(pairing.reference, step);
  std::vector<size_t> partners(own.size());
  std::iota(partners.begin(), partners.end(), 0);
  norms.judgements = judge_paired_norms(pairing, step, partners);
  if (root_of(norms.judgements) == nullptr || !norms.share_limits) return norms;
  // Ranks may clip their layers in another order, as each one's gradients arrive.
  const std::vector<size_t> ours = clips_by_size(pairing.candidate, step);
  for (size_t i = 0; i < own.size(); ++i) partners[own[i]] = ours[i];
  if (Judgements again = judge_paired_norms(pairing, step, partners); root_of(again) == nullptr)
    norms.judgements = std::move(again);
  return norms;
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
  Judgements final = judge_role(pairing, Role::Gradient, step, slack);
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

std::string doubt_from_flat_norm(const Pairing& pairing, int step, const Judgements& judgements) {
  // torch's norm on a CPU adds up the squares in order: 6e-5 too low for 2 million, 5e-4 for 8.
  constexpr double kPerElement = 1.0 / 256;
  constexpr double kMost = 1e-2;
  double elements = 0;
  for (const Entry* gradient : pairing.reference.all(Role::Gradient, step))
    elements += static_cast<double>(element_count(gradient->shape));
  const double bound = std::min(kPerElement * elements * unit_roundoff(DType::Float32), kMost);
  const auto may_be_so = [&](const Judgement& it) {
    return it.passed() ||
           ((it.finding->kind == Kind::GradNorm || it.finding->cause == Cause::Scaled) &&
            it.finding->error <= bound);
  };
  const Finding* root = root_of(judgements);
  if (!root || !bites(pairing.reference, step) || !std::ranges::all_of(judgements, may_be_so))
    return "";
  return fmt::format(
      "the clipped gradients are off by a share of {:.1e}, as they may be where their norm is "
      "taken over one flat bucket in fp32. Take that in float64, or tensor by tensor",
      root->error);
}

}  // namespace rankwise::recording
