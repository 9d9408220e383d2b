#include "checker/judge/setting.h"

#include <algorithm>
#include <cmath>

#include "checker/judge/allowance.h"

namespace rankwise {

void SettingNoise::add(double reference, double calibration) {
  if (reference == calibration || reference == 0) return;
  // A float64 run is calibrated in float32.
  const double narrowing =
      precision_ == DType::Float64 ? unit_roundoff(precision_) / unit_roundoff(DType::Float32) : 1;
  relative_ = std::max(
      {relative_, narrowing * std::abs(calibration / reference - 1), unit_roundoff(precision_)});
}

void SettingNoise::mark_computed() { relative_ = std::max(relative_, unit_roundoff(precision_)); }

void SettingNoise::mark_uncalibrated() { unseen_ = std::max(unseen_, unit_roundoff(precision_)); }

SettingNoise::Fit SettingNoise::fit(double actual, double expected) const {
  constexpr double kAllowed = 8;
  // The noise of one number is measured by few samples, which may all be low.
  constexpr double kBeyondDoubt = 256;
  const double error = std::abs(actual / expected - 1);
  if (is_same_setting(actual, expected) || error <= std::min(kAllowed * relative_, kBluntest))
    return Fit::Within;
  const double noise = std::max(relative_, unseen_);
  return error <= std::min(kBeyondDoubt * noise, kBluntest) ? Fit::Doubtful : Fit::Beyond;
}

}  // namespace rankwise
