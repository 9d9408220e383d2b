#include "checker/check/gradients.h"

#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include <numeric>

#include "checker/check/sketch.h"
#include "checker/judge/gradient_noise.h"
#include "checker/judge/tiling.h"
#include "common/numeric/convert.h"
#include "common/weights/names.h"

namespace rankwise::check {
namespace {

/// For float64, which has no wider type to show its noise: in ulps of a typical gradient's element.
constexpr double kFloat64Ulps = 1000;
/// Further samples raise the noise by so many times, or up to so much of the gradient. Beyond both
/// they show a jump, which would make the check too blunt to say `equal`.
constexpr double kMostResampled = 4;
constexpr double kLeastJump = 1e-4;

TensorView reference_values(const RunComparison& runs, const Gradient& gradient) {
  return scaled(runs.own_values(*gradient.own), gradient.own->scale());
}

/// Before clipping, unless either run goes on to change its clipped gradient, say to reduce it.
Gradient gradient_to_judge(const RunComparison& runs, const WholeTensor& whole, const Entry& own) {
  const auto is_only_scaled = [](const Entry* entry) { return entry->fields.contains("scale"); };
  const Entries theirs = runs.guide.map.entries(whole, Role::Gradient, own.step);
  if (theirs.empty() || !is_only_scaled(&own) || !std::ranges::all_of(theirs, is_only_scaled))
    return {&whole, Role::Gradient, &own};
  return {&whole, Role::Unclipped,
          runs.reference().find(Role::Unclipped, own.step, own.rank, own.name)};
}

double norm_of_terms(const RunComparison& runs, const Gradient& gradient) {
  double greatest = 0;
  for (const Entry* entry :
       runs.guide.map.entries(*gradient.whole, Role::Gradient, gradient.own->step))
    greatest = std::max(greatest, entry->fields.value("terms", 0.0));
  return greatest;
}

/// A smooth gradient moves as far one way as the other, so what is left is rounding, or a jump.
double second_difference(const RunComparison& runs, const Gradient& gradient,
                         const TensorView& values) {
  if (runs.references.jittered.empty()) return 0;
  const Entry& own = *gradient.own;
  std::vector<double> sums = to_doubles(scaled(sketch_of(values), -2));
  for (const RunLog& run : runs.references.jittered) {
    const Entry* entry = run.find(gradient.role, own.step, own.rank, own.name);
    if (entry == nullptr || entry->tensor().shape != Shape{std::ssize(sums)}) return 0;
    std::ranges::transform(sums, sketch_in(run, *entry), sums.begin(), std::plus());
  }
  return std::sqrt(std::inner_product(sums.begin(), sums.end(), sums.begin(), 0.0));
}

void measure_noises(RunComparison& runs, std::vector<Gradient>& gradients) {
  std::vector<GradientNoise> pooled;
  for (Gradient& gradient : gradients) {
    const TensorView values = reference_values(runs, gradient);
    const double norm = norm_of(values);
    const auto measured = runs.noise_of(gradient.role, *gradient.own, values);
    if (!measured) {
      runs.checker.inconclusive(
          fmt::format("step {}: the calibration run has no finite gradient of {}",
                      gradient.own->step, without_wrappers(gradient.own->name)));
    }
    Noise& noise = gradient.noise = measured.value_or(Noise{norm, 0});
    noise.distance = std::max(noise.distance, unit_roundoff(runs.precision) * norm);
    gradient.jump = second_difference(runs, gradient, values);
    const double resampled = gradient.jump / std::sqrt(3.0);
    if (resampled <= std::max(kMostResampled * noise.distance, kLeastJump * norm))
      noise.distance = std::max(noise.distance, resampled);
    pooled.push_back({&noise, values.numel(), norm_of_terms(runs, gradient)});
  }
  pool_noise(pooled, runs.precision, runs.precision == DType::Float64 ? kFloat64Ulps : 0);
}

}  // namespace

std::vector<Gradient> gradients_of(RunComparison& runs, int step) {
  std::vector<Gradient> gradients;
  for (const Entry* own : runs.reference().all(Role::Gradient, step)) {
    const WholeTensor* whole = runs.guide.map.find(own->rank, own->name);
    if (whole != nullptr && runs.is_compared(*whole) && !runs.is_repeat(Role::Gradient, *own))
      gradients.push_back(gradient_to_judge(runs, *whole, *own));
  }
  measure_noises(runs, gradients);
  return gradients;
}

ShardedTensor candidate_values(const RunComparison& runs, const Gradient& gradient) {
  const StateMap& map = runs.guide.map;
  ShardedTensor tensor = runs.guide.pieces(*gradient.whole, gradient.role, gradient.own->step);
  std::map<int, double> scales;
  for (const Entry* entry : map.entries(*gradient.whole, gradient.role, gradient.own->step))
    scales[entry->rank] = entry->scale();
  for (Piece& piece : tensor.pieces) piece.values = scaled(piece.values, scales[piece.rank]);
  tensor = within_span(std::move(tensor), *gradient.own);
  // An expert that got no tokens has no gradient.
  if (tensor.pieces.empty() || Tiling(tensor).gap() != nullptr)
    return ShardedTensor::of(read_padded(tensor, 0));
  return tensor;
}

double allowance_of(const Gradient& gradient) { return kNoiseMultiple * gradient.noise.distance; }

Judgement judge_gradient(const RunComparison& runs, const Gradient& gradient) {
  const int step = gradient.own->step;
  const Subject subject{step, Kind::Gradient, without_wrappers(gradient.own->name)};
  const TensorView expected = reference_values(runs, gradient);
  if (runs.guide.map.entries(*gradient.whole, gradient.role, step).empty() && norm_of(expected) > 0)
    return failure(subject, Cause::Missing, "is in the reference, but reaches no rank's optimizer");
  return judge(subject, candidate_values(runs, gradient), expected,
               {.allowed = allowance_of(gradient),
                .below_noise = gradient.noise.is_negligible,
                .identical_replicas = runs.is_deterministic()});
}

std::vector<Judgement> find_extra_gradients(const RunComparison& runs, int step) {
  std::vector<Judgement> judgements;
  for (const WholeTensor& whole : runs.guide.map.tensors) {
    if (runs.reference().world() > 1 || !runs.is_compared(whole) ||
        runs.reference().find(Role::Gradient, step, 0, whole.name()) != nullptr)
      continue;
    std::vector<int> ranks;
    for (const Piece& piece : runs.guide.map.read(whole, Role::Gradient, step).pieces) {
      if (norm_of(piece.values) > 0 && std::ranges::count(ranks, piece.rank) == 0)
        ranks.push_back(piece.rank);
    }
    if (ranks.empty()) continue;
    judgements.push_back(failure({step, Kind::Gradient, without_wrappers(whole.name())},
                                 Cause::Missing, "is in the run, but not in the reference", ranks));
  }
  return judgements;
}

std::optional<Judgement> judge_clipping(const RunComparison& runs,
                                        const std::vector<Gradient>& gradients) {
  double squares = 0;
  double noise_squares = 0;
  for (const Gradient& gradient : gradients) {
    squares += std::pow(gradient.noise.norm, 2);
    noise_squares += std::pow(gradient.noise.distance, 2);
  }
  const double norm_noise = squares > 0 ? std::sqrt(noise_squares / squares) : 0;
  std::optional<Judgement> worst;
  for (const Gradient& gradient : gradients) {
    if (gradient.role != Role::Unclipped) continue;
    const auto& [rank, step, name, tensors, fields] = *gradient.own;
    const double own = runs.reference().find(Role::Gradient, step, rank, name)->scale();
    const Entry* wide = runs.references.calibration.find(Role::Gradient, step, rank, name);
    const double own_noise = wide == nullptr ? 0 : std::abs(wide->scale() / own - 1);
    const double allowed = kNoiseMultiple * std::max(norm_noise, own_noise);
    for (const Entry* entry : runs.guide.map.entries(*gradient.whole, Role::Gradient, step)) {
      const double error = std::abs(entry->scale() / own - 1);
      if (worst && error <= worst->measurement.error) continue;
      worst = {
          .measurement = {step, Kind::GradNorm, "grad_norm", error, allowed, error <= allowed}};
      if (error <= allowed) continue;
      worst->finding = {
          .step = step,
          .kind = Kind::GradNorm,
          .name = "grad_norm",
          .ranks = {entry->rank},
          .error = error,
          .allowed = allowed,
          .detail = fmt::format("or its limit is wrong: rank {} clips gradients by a factor of "
                                "{:.6g}, and the reference by {:.6g}",
                                entry->rank, entry->scale(), own),
          .where = entry->fields.value("where", "")};
    }
  }
  return worst;
}

}  // namespace rankwise::check
