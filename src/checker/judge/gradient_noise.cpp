#include "checker/judge/gradient_noise.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "checker/judge/tiling.h"

namespace rankwise {
namespace {

/// Of a typical gradient of its size.
constexpr double kNegligible = 1e-4;
/// Terms that are unrelated lose less than this in their sum.
constexpr double kCancellation = 4;
/// Terms that cancel may be so many times larger than a typical gradient.
constexpr double kLeftUlps = 64;

/// The factor that all terms share, from the gradient in which they cancel least. One that a fault
/// has shrunk would make all others seem to cancel.
double shared_factor_of(std::span<const GradientNoise> gradients) {
  std::multimap<double, const Terms*> by_ratio;
  for (const auto& [noise, elements, terms] : gradients) {
    if (!noise->dominates() && terms.norm > 0) by_ratio.emplace(terms.norm / noise->norm, &terms);
  }
  for (const auto& [ratio, terms] : by_ratio) {
    if (!terms->fall_short()) return ratio;
  }
  return INFINITY;
}

}  // namespace

bool falls_short(const ShardedTensor& actual, const TensorView& expected) {
  const Tiling tiling(actual);
  return tiling.gap() == nullptr && norm_of(tiling.read_all()) < norm_of(expected) / 2;
}

void pool_noise(std::span<const GradientNoise> gradients, DType precision, double least_ulps) {
  std::vector<double> relative;
  double squares = 0;
  double elements = 0;
  const double shared_factor = shared_factor_of(gradients);
  for (const GradientNoise& gradient : gradients) {
    const Noise& noise = *gradient.noise;
    if (!noise.dominates()) relative.push_back(noise.distance / noise.norm);
    squares += noise.norm * noise.norm;
    elements += static_cast<double>(gradient.elements);
  }
  // A small tensor's one sample is often far too low, so none is quieter than the median.
  std::ranges::sort(relative);
  const double median = relative.empty() ? 0 : relative[relative.size() / 2];
  const double roundoff = unit_roundoff(precision);
  // What is left where terms cancel varies widely with their order, and is often nothing at all.
  const double left_over = std::max(roundoff, std::min(kLeftUlps * roundoff, kNegligible / 8));
  for (const GradientNoise& gradient : gradients) {
    Noise& noise = *gradient.noise;
    const double typical = std::sqrt(squares / std::max(elements, 1.0) * gradient.elements);
    const bool is_zero = noise.is_zero_on_paper();
    const double least = std::max(least_ulps * roundoff, noise.dominates() ? left_over : 0);
    const double terms = gradient.terms.norm / shared_factor;
    const bool cancels = terms > kCancellation * noise.norm;
    noise.distance = std::max(
        {noise.distance, least * typical, median * noise.norm, cancels ? roundoff * terms : 0});
    const bool is_drowned = !(noise.norm > 32 * noise.distance);
    noise.is_negligible = is_zero || (is_drowned && noise.distance <= kNegligible * typical);
  }
}

}  // namespace rankwise
