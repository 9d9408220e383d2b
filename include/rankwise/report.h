#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace rankwise {

enum class Verdict { Equal, Diverged, Inconclusive };

enum class Kind {
  Weight,
  Input,
  Activation,
  Loss,
  Gradient,
  GradNorm,
  Update,
  State,
  Tensor,
  Buffer
};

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

/// Where in a tensor the error lies. The tensor is seen as a matrix, with its last dimension across
/// and the others down, and is cut into `rows` by `columns` cells of nearly equal size.
struct ErrorMap {
  std::vector<int64_t> shape;
  int rows = 0;
  int columns = 0;
  /// Row by row: each cell's root-mean-square error over the reference's root mean square.
  std::vector<double> cells;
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
  /// What was done wrong, where a test has shown that: "setting", "duplicated_data".
  std::string mistake;
  /// The user's file and line, where the finding has one.
  std::string where;
};

/// How far one tensor was from the reference, whether it passed or not.
struct Measurement {
  int step = 0;
  Kind kind = Kind::Tensor;
  std::string name;
  /// Both relative L2. `allowed` is 0 where the bits must be the same.
  double error = 0;
  double allowed = 0;
  /// False also where the error is small but, say, the replicas differ.
  bool passed = true;
};

/// How sharp the check of one step's gradients was.
struct StepSensitivity {
  int step = 0;
  double sensitivity = 0;
  /// Gradients that are mostly rounding noise. They are judged absolutely and not counted above.
  int64_t below_noise = 0;
};

/// State that was seen and not compared.
struct Unchecked {
  std::string name;
  std::string why;
};

struct Report {
  Verdict verdict = Verdict::Inconclusive;
  int64_t checked = 0;
  /// The relative error above which any gradient would have been flagged, in the first step.
  double sensitivity = 0;
  /// In execution order, so the first is the root.
  std::vector<Finding> findings;
  /// What was left unchecked or assumed, and why a verdict is inconclusive.
  std::vector<std::string> notes;
  std::vector<StepSensitivity> steps;
  /// In execution order.
  std::vector<Measurement> measurements;
  /// Of the first finding, if its values could be compared.
  std::optional<ErrorMap> error_map;
  std::vector<Unchecked> unchecked;
  /// Whether the run took more steps than were checked.
  bool run_went_on = false;
};

}  // namespace rankwise
