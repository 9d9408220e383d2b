#include "checker/judge/gradient_noise.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace rankwise {
namespace {

/// Of a typical gradient of its size.
constexpr double kNegligible = 1e-4;
/// Terms that are unrelated lose less than this in their sum.
constexpr double kCancellation = 4;

}  // namespace

void pool_noise(std::span<const GradientNoise> gradients, DType precision, double least_ulps) {
  std::vector<double> relative;
  double squares = 0;
  double elements = 0;
  double least_ratio = INFINITY;
  for (const GradientNoise& gradient : gradients) {
    const Noise& noise = *gradient.noise;
    if (!noise.dominates()) relative.push_back(noise.distance / noise.norm);
    if (!noise.dominates() && gradient.norm_of_terms > 0)
      least_ratio = std::min(least_ratio, gradient.norm_of_terms / noise.norm);
    squares += noise.norm * noise.norm;
    elements += static_cast<double>(gradient.elements);
  }
  // A small tensor's one sample is often far too low, so none is quieter than the median.
  std::ranges::sort(relative);
  const double median = relative.empty() ? 0 : relative[relative.size() / 2];
  for (const GradientNoise& gradient : gradients) {
    Noise& noise = *gradient.noise;
    const double typical = std::sqrt(squares / std::max(elements, 1.0) * gradient.elements);
    const bool is_zero = noise.is_zero_on_paper();
    // What is left where terms cancel varies widely with their order.
    const double ulps = std::max(least_ulps, noise.dominates() && noise.distance > 0 ? 1.0 : 0.0);
    const double terms = gradient.norm_of_terms / least_ratio;
    const bool cancels = terms > kCancellation * noise.norm;
    noise.distance =
        std::max({noise.distance, ulps * unit_roundoff(precision) * typical, median * noise.norm,
                  cancels ? unit_roundoff(precision) * terms : 0});
    const bool is_drowned = !(noise.norm > 32 * noise.distance);
    noise.is_negligible = is_zero || (is_drowned && noise.distance <= kNegligible * typical);
  }
}

}  // namespace rankwise
