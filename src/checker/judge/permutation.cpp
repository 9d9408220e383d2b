#include "checker/judge/permutation.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "common/numeric/convert.h"

namespace rankwise {
namespace {

// A slice is known by a few sums of its elements under random signs. Distances between such
// sketches estimate the distances between the slices.
constexpr int kSums = 8;
using Sketch = std::array<double, kSums>;

constexpr int64_t kLongestDimension = 1 << 18;
constexpr int64_t kMostSketchPairs = 1 << 26;
/// Smaller blocks find a near neighbour by chance.
constexpr int64_t kSmallestBlock = 4;

uint64_t scrambled(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

struct Sketches {
  std::vector<Sketch> candidate;
  std::vector<Sketch> reference;

  /// Estimates the squared distance between `count` slices of each, giving up above `limit`.
  double squared_distance(int64_t ours, int64_t theirs, int64_t count, double limit) const {
    double sum = 0;
    for (int64_t i = 0; i < count && sum <= limit; ++i) {
      for (int k = 0; k < kSums; ++k) {
        const double difference = candidate[ours + i][k] - reference[theirs + i][k];
        sum += difference * difference / kSums;
      }
    }
    return sum;
  }
};

Sketches sketch_slices(const Tiling& candidate, const Tiling& reference, size_t dim) {
  const Shape& shape = reference.shape();
  const int64_t length = shape[dim];
  const int64_t inner = element_count({shape.begin() + dim + 1, shape.end()});
  Sketches sketches{std::vector<Sketch>(length), std::vector<Sketch>(length)};
  for_each_block(candidate, reference, [&](int64_t first, auto ours, auto theirs) {
    for (int64_t i = 0; i < std::ssize(ours); ++i) {
      const int64_t line = (first + i) / inner;
      const uint64_t signs = scrambled(1 + line / length * inner + (first + i) % inner);
      Sketch& our_sketch = sketches.candidate[line % length];
      Sketch& their_sketch = sketches.reference[line % length];
      for (int k = 0; k < kSums; ++k) {
        const double sign = static_cast<double>(signs >> k & 1) * 2 - 1;
        our_sketch[k] += sign * ours[i];
        their_sketch[k] += sign * theirs[i];
      }
    }
    return true;
  });
  return sketches;
}

/// For each of the candidate's `blocks`, the reference's that it is; nothing if one fits none.
std::optional<std::vector<int64_t>> match_blocks(const Sketches& sketches, int64_t blocks,
                                                 double allowed) {
  const int64_t size = std::ssize(sketches.reference) / blocks;
  double budget = allowed * allowed;
  std::vector<int64_t> order;
  std::vector<bool> taken(blocks);
  for (int64_t ours = 0; ours < blocks; ++ours) {
    std::optional<int64_t> best;
    double least = std::nextafter(budget, std::numeric_limits<double>::infinity());
    for (int64_t offset = 0; offset < blocks; ++offset) {
      const int64_t theirs = (ours + offset) % blocks;
      if (taken[theirs]) continue;
      const double distance = sketches.squared_distance(ours * size, theirs * size, size, least);
      if (distance < least) {
        least = distance;
        best = theirs;
      }
    }
    if (!best) return std::nullopt;
    budget -= least;
    taken[*best] = true;
    order.push_back(*best);
  }
  if (std::ranges::is_sorted(order)) return std::nullopt;
  return order;
}

}  // namespace

std::optional<std::string> find_block_order(const Tiling& candidate, const Tiling& reference,
                                            double allowed) {
  const Shape& shape = reference.shape();
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const int64_t length = shape[dim];
    if (length < 2 || length > kLongestDimension) continue;
    const Sketches sketches = sketch_slices(candidate, reference, dim);
    for (int64_t blocks = 2; blocks <= length && blocks * length <= kMostSketchPairs; ++blocks) {
      if (length % blocks != 0 || element_count(shape) / blocks < kSmallestBlock) continue;
      auto order = match_blocks(sketches, blocks, allowed);
      if (!order) continue;
      constexpr int64_t kShown = 12;
      order->resize(std::min(blocks, kShown));
      return fmt::format("has the reference's {} blocks of {} along dimension {} in the order {}{}",
                         blocks, length / blocks, dim, fmt::join(*order, ", "),
                         blocks > kShown ? ", ..." : "");
    }
  }
  return std::nullopt;
}

bool same_values(const Tiling& candidate, const Tiling& reference, DType dtype) {
  const auto hash = [&](double value) {
    return scrambled(std::bit_cast<uint64_t>(rounded(value, dtype) + 0.0));
  };
  uint64_t balance = 0;
  for_each_block(candidate, reference, [&](int64_t, auto ours, auto theirs) {
    for (size_t i = 0; i < ours.size(); ++i) balance += hash(ours[i]) - hash(theirs[i]);
    return true;
  });
  return balance == 0;
}

double rounded(double value, DType dtype) {
  if (!is_floating(dtype) || dtype == DType::Float64 || !std::isnormal(value)) return value;
  const double binade = std::ldexp(1.0, std::ilogb(value));
  const double step = std::max(2 * unit_roundoff(dtype) * binade, least_positive(dtype));
  return std::nearbyint(value / step) * step;
}

TensorView sorted(const TensorView& tensor) {
  std::vector<double> values = to_doubles(tensor);
  const auto nans = std::ranges::partition(values, [](double value) { return !std::isnan(value); });
  std::sort(values.begin(), nans.begin());
  return view_of_doubles(std::move(values), tensor.shape);
}

}  // namespace rankwise
