#include "checker/diff/recording/flips.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "checker/judge/tiling.h"

namespace rankwise::recording {
namespace {

/// Flipping a share of the paths moves a gradient by about the root of that share. A small tensor
/// near the flip moves by some times more.
double explained_by(int64_t flips, int64_t total) {
  return 16 * std::sqrt(static_cast<double>(flips) / total);
}

std::vector<size_t> greatest(std::span<const double> row, int64_t kept) {
  std::vector<size_t> order(row.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(),
                           [&](size_t i) { return std::isnan(row[i]) ? 0 : row[i]; });
  order.resize(std::clamp<int64_t>(kept, 0, std::ssize(row)));
  std::ranges::sort(order);
  return order;
}

}  // namespace

Flips find_flips(const ShardedTensor& candidate, const TensorView& reference,
                 const std::vector<Kink>& kinks) {
  const int64_t width = reference.shape.empty() ? 1 : reference.shape.back();
  const bool jumps_at_zero = std::ranges::count(kinks, 0, &Kink::width) > 0;
  const auto choice = std::ranges::find(kinks, width, &Kink::width);
  if (!jumps_at_zero && choice == kinks.end()) return {};
  int64_t signs = 0;
  int64_t choices = 0;
  const auto count = [&](int64_t, auto ours, auto theirs) {
    for (size_t i = 0; jumps_at_zero && i < ours.size(); ++i) {
      signs += (ours[i] > 0) != (theirs[i] > 0);
    }
    for (int64_t i = 0; choice != kinks.end() && i + width <= std::ssize(ours); i += width) {
      choices += greatest(ours.subspan(i, width), choice->kept) !=
                 greatest(theirs.subspan(i, width), choice->kept);
    }
    return true;
  };
  for_each_block(Tiling(candidate), Tiling(ShardedTensor::of(reference)), count);
  const double of_choices = explained_by(choices, reference.numel() / width);
  return {std::max(explained_by(signs, reference.numel()), of_choices), of_choices};
}

}  // namespace rankwise::recording
