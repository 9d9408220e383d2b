#include "checker/diff/recording/flips.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "checker/judge/allowance.h"
#include "checker/judge/tiling.h"
#include "common/numeric/convert.h"

namespace rankwise::recording {
namespace {

/// Flipping a share of the paths moves a gradient by about the root of that share. A small tensor
/// near the flip moves by some times more.
double explained_by(int64_t flips, int64_t total) {
  return 16 * std::sqrt(static_cast<double>(flips) / total);
}

double explained_by_one_flip(const Kink& kink) {
  if (kink.width == kQuantiser) return kBluntest;
  if (kink.kept <= 0) return 0;
  const double explained = explained_by(1, kink.kept);
  // Another label changes all of a row's gradient.
  if (kink.width == kNearDecision) return std::min(explained, 1.0);
  return kink.width == kNearJump || kink.width == kUnseenJump ? std::min(explained, kBluntest) : 0;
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

/// A choice of the `kept` greatest values, in a box of this shape at any place.
struct Window {
  Shape shape;
  int64_t kept = 1;
  /// It passes on the value and not the place, so only its gradient jumps.
  bool is_pool = false;
};

/// A recording does not say which tensor a choice was made in, so any that fits will do.
std::vector<Window> windows_in(const Shape& shape, const std::vector<Kink>& kinks) {
  constexpr size_t kFirstSpatial = 2;
  std::vector<Window> windows;
  for (const Kink& kink : kinks) {
    const bool is_pool = kink.width == kPool;
    const Window point{Shape(shape.size(), 1), is_pool ? 1 : kink.kept, is_pool};
    if (is_pool && shape.size() > kFirstSpatial) {
      Window& pool = windows.emplace_back(point);
      for (size_t dim = kFirstSpatial; dim < shape.size(); ++dim)
        pool.shape[dim] = std::min(kink.kept, shape[dim]);
    }
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      if (shape[dim] == kink.width) windows.emplace_back(point).shape[dim] = kink.width;
    }
  }
  return windows;
}

/// Of the elements of a box at the origin of a contiguous tensor.
Shape offsets_in(const Shape& box, const Shape& whole) {
  Shape offsets = {0};
  for (size_t dim = 0; dim < box.size(); ++dim) {
    Shape longer;
    for (const int64_t offset : offsets) {
      for (int64_t at = 0; at < box[dim]; ++at) longer.push_back(offset * whole[dim] + at);
    }
    offsets = std::move(longer);
  }
  return offsets;
}

double explained_by_choices(const std::vector<double>& ours, const std::vector<double>& theirs,
                            const Shape& shape, const Window& window) {
  Shape places = shape;
  for (size_t dim = 0; dim < shape.size(); ++dim) places[dim] -= window.shape[dim] - 1;
  const Shape origins = offsets_in(places, shape);
  const Shape offsets = offsets_in(window.shape, shape);
  std::vector<double> row(offsets.size());
  const auto flips = [&](int64_t origin) {
    const auto choice = [&](const std::vector<double>& values) {
      std::ranges::transform(offsets, row.begin(), [&](int64_t at) { return values[origin + at]; });
      return greatest(row, window.kept);
    };
    return choice(ours) != choice(theirs);
  };
  return explained_by(std::ranges::count_if(origins, flips), std::ssize(origins));
}

}  // namespace

Flips unseen_flips(const std::vector<Kink>& kinks) {
  Flips flips;
  for (const Kink& kink : kinks) {
    const double explained = explained_by_one_flip(kink);
    flips.in_backward = std::max(flips.in_backward, explained);
    if (kink.width != kUnseenJump) flips.in_forward = std::max(flips.in_forward, explained);
  }
  return flips;
}

bool may_count_flips(const Run& reference, int step, const ShardedTensor& actual,
                     const TensorView& expected) {
  // A flip takes one from a count and adds it to another, and not all rows need be counted.
  constexpr double kPerFlip = 4;
  double near_share = 0;
  for (int at = 1; at <= step; ++at) {
    for (const Entry* loss : reference.all(Role::Loss, at)) {
      for (const Kink& kink : loss->kinks) {
        if (kink.width == kNearDecision && kink.kept > 0)
          near_share = std::max(near_share, 1.0 / static_cast<double>(kink.kept));
      }
    }
  }
  if (near_share == 0) return false;
  const std::vector<double> ours = to_doubles(Tiling(actual).read_all());
  const std::vector<double> theirs = to_doubles(expected);
  double moved = 0;
  double total = 0;
  for (size_t i = 0; i < theirs.size(); ++i) {
    if (ours[i] != std::round(ours[i]) || theirs[i] != std::round(theirs[i])) return false;
    moved += std::abs(ours[i] - theirs[i]);
    total += std::abs(theirs[i]);
  }
  return moved <= std::min(kPerFlip * near_share, kBluntest) * total;
}

Flips find_flips(const ShardedTensor& candidate, const TensorView& reference,
                 const std::vector<Kink>& kinks) {
  Flips flips;
  if (std::ranges::count(kinks, 0, &Kink::width) > 0) {
    int64_t signs = 0;
    const auto count = [&](int64_t, auto ours, auto theirs) {
      for (size_t i = 0; i < ours.size(); ++i) signs += (ours[i] > 0) != (theirs[i] > 0);
      return true;
    };
    for_each_block(Tiling(candidate), Tiling(ShardedTensor::of(reference)), count);
    flips.in_backward = explained_by(signs, reference.numel());
  }
  const std::vector<Window> windows = windows_in(reference.shape, kinks);
  if (windows.empty()) return flips;
  const std::vector<double> ours = to_doubles(Tiling(candidate).read_all());
  const std::vector<double> theirs = to_doubles(reference);
  if (ours == theirs) return flips;
  for (const Window& window : windows) {
    const double explained = explained_by_choices(ours, theirs, reference.shape, window);
    flips.in_backward = std::max(flips.in_backward, explained);
    if (!window.is_pool) flips.in_forward = std::max(flips.in_forward, explained);
  }
  return flips;
}

}  // namespace rankwise::recording
