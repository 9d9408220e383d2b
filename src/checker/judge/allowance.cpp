#include "checker/judge/allowance.h"

#include <algorithm>
#include <cmath>

#include "common/numeric/compare.h"

namespace rankwise {
namespace {

double finite_distance(const Comparison& comparison) {
  return static_cast<double>(std::sqrt(comparison.difference_squares));
}

/// Whether it has the 24 binary digits of an fp32 number, and no more.
bool was_fp32(double value) {
  constexpr double kShort = 4096;
  int exponent = 0;
  const double digits = std::frexp(value, &exponent) * kShort;
  return static_cast<float>(value) == value && digits != std::trunc(digits);
}

}  // namespace

double norm_of(const TensorView& tensor) { return compare(tensor, tensor).reference_norm(); }

Noise measure_noise(const TensorView& reference, const TensorView& calibration, DType precision) {
  const Comparison comparison = compare(calibration, reference, {.equal_nan = true});
  const double floor = unit_roundoff(precision) * comparison.reference_norm();
  if (precision != DType::Float64) {
    return {std::max(finite_distance(comparison), floor), comparison.candidate_norm()};
  }
  const double narrowing = unit_roundoff(DType::Float64) / unit_roundoff(DType::Float32);
  // What the fp32 calibration run cannot resolve is noise in fp64 too, where there is no finer run
  // to show it.
  const Noise in_fp32{finite_distance(comparison), comparison.reference_norm()};
  return {std::max(in_fp32.distance * narrowing, floor), in_fp32.dominates() ? 0 : in_fp32.norm};
}

double noise_multiple(int step, int64_t elements) {
  // The noise of a few elements is a poor estimate of what another order of summing gives.
  constexpr int64_t kFew = 16;
  return step > 1 || elements <= kFew ? 8 : 4;
}

double replay_allowance(const TensorView& replay, const TensorView* before, DType stored) {
  // Storing a value rounds it once or twice; the formula for its change takes a dozen operations.
  constexpr double kStoring = 3;
  constexpr double kComputing = 16;
  const double underflow = least_positive(stored) * std::sqrt(replay.numel());
  if (!is_floating(stored)) return 0;
  if (before == nullptr) return kComputing * unit_roundoff(stored) * norm_of(replay) + underflow;
  const Comparison change = compare(*before, replay, {.equal_nan = true});
  const double size = std::max(change.candidate_norm(), change.reference_norm());
  return unit_roundoff(stored) * (kStoring * size + kComputing * finite_distance(change)) +
         underflow;
}

double inexact_update(DType stored) { return std::sqrt(unit_roundoff(stored)); }

double settings_rounding(const std::map<std::string, double>& settings) {
  const auto setting = [&](const char* key) {
    const auto found = settings.find(key);
    return found == settings.end() ? 0 : found->second;
  };
  const double beta = std::max(setting("beta1"), setting("beta2"));
  const bool is_in_fp32 = setting("fused") != 0 || setting("capturable") != 0 || was_fp32(beta);
  return is_in_fp32 && beta < 1 ? 2 * unit_roundoff(DType::Float32) / (1 - beta) : 0;
}

double clip_guard_share(double norm, double limit) {
  constexpr double kGuard = 1e-6;
  return norm + kGuard > limit ? kGuard / (norm + kGuard) : 0;
}

bool is_same_setting(double a, double b) {
  return a == b || std::abs(a - b) <= (was_fp32(a) || was_fp32(b) ? 1e-5 : 1e-11) * std::abs(b);
}

}  // namespace rankwise
