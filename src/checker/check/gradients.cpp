#include "checker/check/gradients.h"

#include <fmt/format.h>
#include <algorithm>
#include <cmath>

#include "checker/judge/tiling.h"
#include "common/numeric/convert.h"
#include "common/weights/names.h"

namespace rankwise::check {
namespace {

/// One calibration run is one sample of the noise, from one order of summing.
constexpr double kNoiseMultiple = 8;
/// For float64, which has no wider type to show its noise: in ulps of a typical gradient's element.
constexpr double kFloat64Ulps = 1000;
/// Of a typical gradient of the same size, or of the gradient's own noise.
constexpr double kNegligible = 1e-3;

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

/// How large the gradient is on one rank's rows. Those may cancel, and their rounding does not.
double norm_on_one_share(const RunComparison& runs, const Gradient& gradient) {
  const Entry& own = *gradient.own;
  double squares = 0;
  for (const RunLog& share : runs.references.shares) {
    const Entry* entry = share.find(gradient.role, own.step, own.rank, own.name);
    for (const double sum : entry == nullptr ? std::vector<double>() : sketch_in(share, *entry))
      squares += sum * sum / static_cast<double>(runs.references.shares.size());
  }
  return std::sqrt(squares);
}

void measure_noises(RunComparison& runs, std::vector<Gradient>& gradients) {
  const double roundoff = unit_roundoff(runs.precision);
  std::vector<double> relative;
  double squares = 0;
  double elements = 0;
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
    noise.distance = std::max(noise.distance, roundoff * norm);
    if (!noise.dominates()) relative.push_back(noise.distance / noise.norm);
    squares += norm * norm;
    elements += static_cast<double>(values.numel());
  }
  // A small tensor's one sample is often far too low, so none is quieter than the median.
  std::ranges::sort(relative);
  const double median = relative.empty() ? 0 : relative[relative.size() / 2];
  for (Gradient& gradient : gradients) {
    Noise& noise = gradient.noise;
    const double typical = std::sqrt(squares / elements * element_count(gradient.whole->shape()));
    const bool is_zero = noise.norm <= kNegligible * noise.distance;
    // What is left where terms cancel exactly varies widely with their order.
    const double ulps = runs.precision == DType::Float64 ? kFloat64Ulps
                        : is_zero && noise.distance > 0  ? 1
                                                         : 0;
    noise.distance = std::max({noise.distance, ulps * roundoff * typical,
                               median * std::max(noise.norm, norm_on_one_share(runs, gradient))});
    gradient.is_negligible =
        is_zero || (noise.dominates() && allowance_of(gradient) <= kNegligible * typical);
    if (gradient.is_negligible && noise.distance > 0) {
      runs.unchecked.push_back({"the gradient of " + without_wrappers(gradient.own->name),
                                "zero but for rounding, so only its size is bounded"});
    }
  }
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
               {.allowed = allowance_of(gradient), .below_noise = gradient.is_negligible});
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
