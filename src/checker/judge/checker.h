#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checker/judge/allowance.h"
#include "checker/judge/diagnose.h"
#include "checker/judge/judge.h"
#include "common/sharding/sharded_tensor.h"
#include "rankwise/report.h"

namespace rankwise {

struct CheckerOptions {
  /// What the run computes in; its tensors may be stored wider.
  DType precision = DType::Float32;
  std::vector<Degree> degrees;
};

/// Judges a run's tensors one at a time, in execution order, and keeps none of them. Every check
/// also demands that the candidate has the reference's shape, no gap, and bit-identical replicas.
class Checker {
 public:
  explicit Checker(CheckerOptions options);
  ~Checker();

  void identical(const Subject& subject, const ShardedTensor& candidate,
                 const TensorView& reference);

  /// Allows a few times the distance between `reference` and `calibration`, which is the reference
  /// in float64 or, for a float64 run, in float32.
  void within_noise(const Subject& subject, const ShardedTensor& candidate,
                    const TensorView& reference, const TensorView& calibration);

  /// The same, for noise that has been measured already.
  void within_noise(const Subject& subject, const ShardedTensor& candidate,
                    const TensorView& reference, const Noise& noise);

  /// Allows a few ulps from `replay`, a serial computation on the run's own inputs to it.
  /// `before` is the value that the replay started from, if it is an update.
  void replayed(const Subject& subject, const ShardedTensor& candidate, const TensorView& replay,
                const std::optional<TensorView>& before = std::nullopt);

  /// Takes a judgement that the caller reached under a rule of its own.
  void add(Judgement judgement);

  /// The reference has this tensor and the run does not.
  void missing(const Subject& subject);
  /// Keeps the verdict from being `equal`.
  void inconclusive(std::string reason);
  void note(std::string text);
  /// Lists something that was seen and not compared. The first reason counts.
  void unchecked(std::string name, std::string why);

  /// Forgets all that was judged in `step`, the latest, so that it can be judged again.
  void retract(int step);

  bool diverged() const;
  Report report() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// What a clip that bites hides, unless both runs take its norm with torch.
void list_scale_before_clipping(Checker& checker);

}  // namespace rankwise
