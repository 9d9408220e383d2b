#include "checker/diff/recording/clips.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/numeric/convert.h"

namespace rankwise::recording {
namespace {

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

}  // namespace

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
