#include "checker/judge/coarse_update.h"

#include <algorithm>
#include <cmath>

#include "checker/judge/tiling.h"
#include "common/numeric/compare.h"
#include "common/numeric/convert.h"

namespace rankwise {
namespace {

/// An optimizer's own 16-bit arithmetic is off by up to 1%, which tips the root of that otherwise.
constexpr double kMostTipped = 0.3;

TensorView rounded(const TensorView& exact, DType dtype) {
  std::vector<double> values = to_doubles(exact);
  for (double& value : values) {
    int exponent = 0;
    std::frexp(value, &exponent);
    const double ulp = std::max(std::ldexp(unit_roundoff(dtype), exponent), least_positive(dtype));
    value = std::nearbyint(value / ulp) * ulp;
  }
  return view_of_doubles(std::move(values), exact.shape);
}

}  // namespace

std::optional<Misstep> find_misstep(const ShardedTensor& after, const TensorView& expected,
                                    const TensorView& before) {
  if (!is_floating(after.dtype) || size_of(after.dtype) != 2) return std::nullopt;
  const TensorView change = difference(Tiling(after).read_all(), before);
  const Comparison tipped = compare(change, difference(rounded(expected, after.dtype), before));
  if (tipped.outside < kNoChance || !(tipped.relative_error() > kMostTipped)) return std::nullopt;
  const double of_exact = compare(change, difference(expected, before)).slope();
  return Misstep{tipped.relative_error(), tipped.slope(),
                 !(tipped.slope() < 1 - kMostTipped) && !(of_exact > 1 + kMostTipped)};
}

}  // namespace rankwise
