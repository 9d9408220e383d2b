#include <algorithm>
#include <cmath>
#include <limits>

#include "common/numeric/compare.h"

namespace rankwise {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

}  // namespace

Tolerance Tolerance::rounding(DType a, DType b) {
  if (a == b || (!is_floating(a) && !is_floating(b))) return {.equal_nan = true};
  if (!is_floating(a)) a = b;
  if (!is_floating(b)) b = a;
  double rtol = std::max(unit_roundoff(a), unit_roundoff(b));
  double atol = std::max(least_positive(a), least_positive(b)) / 2;
  // torch narrows fp64 by way of fp32, and so rounds twice.
  if (std::max(size_of(a), size_of(b)) == 8 && std::min(size_of(a), size_of(b)) < 4) {
    rtol += unit_roundoff(DType::Float32);
    atol += std::max(atol * 0x1p-11, least_positive(DType::Float32) / 2);
  }
  return {.rtol = rtol, .atol = atol, .equal_nan = true, .stepped = true};
}

double Comparison::candidate_norm() const {
  return static_cast<double>(std::sqrt(candidate_squares));
}

double Comparison::reference_norm() const {
  return static_cast<double>(std::sqrt(reference_squares));
}

double Comparison::distance() const {
  return nonfinite_outside > 0 ? kInfinity : static_cast<double>(std::sqrt(difference_squares));
}

double Comparison::relative_error() const {
  if (nonfinite_outside > 0) return kInfinity;
  if (difference_squares == 0) return 0;
  return static_cast<double>(std::sqrt(difference_squares / reference_squares));
}

double Comparison::slope() const {
  return static_cast<double>(1 + difference_dot_reference / reference_squares);
}

void Comparison::merge(const Comparison& part, const Shape& origin) {
  count += part.count;
  outside += part.outside;
  nonfinite_outside += part.nonfinite_outside;
  candidate_nonfinite += part.candidate_nonfinite;
  reference_nonfinite += part.reference_nonfinite;
  candidate_squares += part.candidate_squares;
  reference_squares += part.reference_squares;
  difference_squares += part.difference_squares;
  difference_dot_reference += part.difference_dot_reference;
  if (part.worst && (!worst || part.worst->difference > worst->difference)) {
    worst = part.worst;
    for (size_t d = 0; d < origin.size(); ++d) worst->index[d] += origin[d];
  }
}

}  // namespace rankwise
