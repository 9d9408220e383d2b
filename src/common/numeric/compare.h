#pragma once

#include <cstdint>
#include <optional>

#include "common/numeric/view.h"

namespace rankwise {

/// Which pairs of elements agree. As in `torch.isclose`, finite ones do when
/// |candidate - reference| <= atol + rtol * |reference|, and an infinity only with itself.
struct Tolerance {
  double rtol = 0;
  double atol = 0;
  bool equal_nan = false;
  /// Makes the rule that of rounding: max(atol, rtol * the power of two below both values).
  bool stepped = false;

  /// Half a step of the coarser of two dtypes; exact when they are the same, or both integers.
  /// NaN agrees with NaN.
  static Tolerance rounding(DType a, DType b);
};

struct ElementPair {
  Shape index;
  double candidate = 0;
  double reference = 0;
  /// Absolute; infinite where either value is not finite.
  double difference = 0;
};

/// What one pass over two tensors found. The sums cover the pairs in which both are finite.
struct Comparison {
  int64_t count = 0;
  /// Pairs that do not agree, `nonfinite_outside` among them.
  int64_t outside = 0;
  /// Pairs that do not agree and in which a value is NaN or infinite.
  int64_t nonfinite_outside = 0;
  int64_t candidate_nonfinite = 0;
  int64_t reference_nonfinite = 0;
  /// Of the pairs that do not agree, one that is farthest apart.
  std::optional<ElementPair> worst;

  // Long doubles, in which the square of any double neither overflows nor vanishes.
  long double candidate_squares = 0;
  long double reference_squares = 0;
  long double difference_squares = 0;
  long double difference_dot_reference = 0;

  double candidate_norm() const;
  double reference_norm() const;
  /// The L2 norm of the difference; infinite if there are any `nonfinite_outside`.
  double distance() const;
  /// `distance` over `reference_norm`: 0 when both are 0, and never NaN.
  double relative_error() const;
  /// The least-squares factor from reference to candidate; NaN for a reference of zeros.
  double slope() const;

  /// Takes in the comparison of another part of the same tensors, which starts at `origin`.
  void merge(const Comparison& part, const Shape& origin = {});
};

/// Compares `candidate` with `scale * reference` in one pass, computing in fp64 or wider. They
/// have one shape, and any dtypes and strides. Large inputs use OpenMP's threads, whose number
/// does not change the result; small ones, and all in a forked child, stay on the caller's.
Comparison compare(const TensorView& candidate, const TensorView& reference,
                   const Tolerance& tolerance = {}, double scale = 1);

/// Whether the two have the same dtype, shape and bits, whatever their strides.
bool identical(const TensorView& a, const TensorView& b);

}  // namespace rankwise
