#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace rankwise {

enum class Verdict { Equal, Diverged, Inconclusive };

enum class Kind { Weight, Input, Activation, Loss, Gradient, GradNorm, Update, State, Tensor };

enum class Cause {
  Scaled,
  Unreduced,
  ReplicasDiffer,
  Permuted,
  Transposed,
  NotUpdated,
  Precision,
  Nonfinite,
  Missing,
  WrongShape,
  Unknown,
};

/// One tensor that is not what the reference computed.
struct Finding {
  /// From 1; 0 before the first step, and in a checkpoint.
  int step = 0;
  Kind kind = Kind::Tensor;
  std::string name;
  std::vector<int> ranks;
  /// Both relative L2.
  double error = 0;
  double allowed = 0;
  Cause cause = Cause::Unknown;
  /// Candidate over reference, for `Cause::Scaled`.
  std::optional<double> factor;
  std::string detail;
};

struct Report {
  Verdict verdict = Verdict::Inconclusive;
  int64_t checked = 0;
  /// The relative error above which any gradient would have been flagged.
  double sensitivity = 0;
  /// In execution order, so the first is the root.
  std::vector<Finding> findings;
  /// What was left unchecked or assumed, and why a verdict is inconclusive.
  std::vector<std::string> notes;
};

}  // namespace rankwise
