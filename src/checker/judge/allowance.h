#pragma once

#include <map>
#include <string>

#include "common/numeric/view.h"

// How far an honest tensor may lie from its reference. docs/verdicts.md gives the reasons.
namespace rankwise {

/// Above this sensitivity a check is too blunt to say `equal`.
inline constexpr double kBluntest = 0.25;

inline constexpr std::string_view kAllZero =
    "all the reference's gradients are zero but for rounding, and give no measure of that. Start "
    "from weights at which the loss is not at its least";

/// How far rounding alone moves a tensor.
struct Noise {
  /// L2, absolute.
  double distance = 0;
  /// The tensor's own L2 norm, as well as it is known.
  double norm = 0;
  /// Of a gradient: it is nothing but rounding, as that of a key's bias, or too small beside the
  /// others to matter. Only such a one is left out of the sensitivity.
  bool is_negligible = false;

  /// Whether there is little in the tensor but rounding.
  bool dominates() const { return !(norm > 4 * distance); }
  /// Whether it all but vanishes in wider types.
  bool is_zero_on_paper() const { return norm <= 1e-3 * distance; }
};

/// Over the values that are finite.
double norm_of(const TensorView& tensor);

/// `calibration` is `reference` in float64 or, where `precision` is float64, in float32.
Noise measure_noise(const TensorView& reference, const TensorView& calibration, DType precision);

/// How many times its noise a tensor of `elements` may be off in `step`.
double noise_multiple(int step, int64_t elements);

/// The L2 distance that a computation in `stored` may be from its exact `replay`. `before` is the
/// value that it started from, or null.
double replay_allowance(const TensorView& replay, const TensorView* before, DType stored);

/// How far a sum over the data may move, when the ranks take it in another order.
inline constexpr double kAnyOrder = 1e-4;

/// The relative error of an update that rounding in its gradient may cause.
double inexact_update(DType stored);

/// The same for settings that are worked with in fp32, as by fused and capturable optimizers.
double settings_rounding(const std::map<std::string, double>& settings);

/// torch's clip divides by the norm plus 1e-6, which a clip by hand or at another scale does not.
/// This is the share of a gradient that it takes.
double clip_guard_share(double norm, double limit);

/// Plain numbers must agree but for their last digits. One may also have been scheduled in fp32.
bool is_same_setting(double a, double b);

}  // namespace rankwise
