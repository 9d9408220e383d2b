#include "checker/judge/sentinels.h"

#include <algorithm>
#include <cmath>

#include "checker/judge/allowance.h"
#include "checker/judge/tiling.h"
#include "common/numeric/convert.h"

namespace rankwise {
namespace {

constexpr double kLeastSentinel = 1e4;

bool has_sentinel(const TensorView& values) {
  const auto is_sentinel = [](double it) {
    return std::isfinite(it) && std::abs(it) >= kLeastSentinel;
  };
  return norm_of(values) >= kLeastSentinel && std::ranges::any_of(to_doubles(values), is_sentinel);
}

}  // namespace

void list_if_behind_sentinels(Checker& checker, const std::string& name, const ShardedTensor& after,
                              const TensorView& expected, const std::optional<TensorView>& before) {
  if (!has_sentinel(expected) && !(before && has_sentinel(*before))) return;
  double squares = 0;
  double error_squares = 0;
  const auto add = [&](int64_t, auto ours, auto theirs) {
    for (size_t i = 0; i < ours.size(); ++i) {
      if (!(std::abs(theirs[i]) < kLeastSentinel)) continue;
      squares += theirs[i] * theirs[i];
      error_squares += std::pow(ours[i] - theirs[i], 2);
    }
    return true;
  };
  for_each_block(Tiling(after), Tiling(ShardedTensor::of(expected)), add);
  if (error_squares <= kAnyOrder * kAnyOrder * squares) return;
  checker.unchecked(name,
                    "its small elements differ, and pass only for the rounding of its huge ones. "
                    "For a sentinel, use infinity");
}

}  // namespace rankwise
