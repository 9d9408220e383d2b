#pragma once

#include "common/numeric/view.h"

namespace rankwise {

/// How far rounding moves one of an optimizer's settings. A plain number it does not move at all,
/// and a rate that is computed from the loss as far as it moves the loss.
class SettingNoise {
 public:
  enum class Fit { Within, Doubtful, Beyond };

  /// `is_measured` if the calibration run has other types, and so shows any setting that is
  /// computed.
  SettingNoise(DType precision, bool is_measured)
      : precision_(precision), unseen_(is_measured ? 0 : unit_roundoff(DType::Float32)) {}

  /// Takes the setting in one step of the reference, and of the calibration run.
  void add(double reference, double calibration);

  /// For a run whose weights were moved too far to sample the noise, and which has moved it too.
  void mark_computed();

  /// For a run with no calibration run, whose setting may follow any tensor of its passes.
  void mark_uncalibrated();

  bool is_computed() const { return relative_ > 0; }
  Fit fit(double actual, double expected) const;

 private:
  DType precision_;
  /// The relative noise that it may have, though no run has shown it.
  double unseen_;
  double relative_ = 0;
};

}  // namespace rankwise
