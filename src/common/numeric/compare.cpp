#include "common/numeric/compare.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <vector>

#include "common/base/fail.h"
#include "common/numeric/chunks.h"
#include "common/numeric/element.h"
#include "common/numeric/simd.h"
#include "common/numeric/walk.h"

namespace rankwise {
namespace {

/// Below this, a block's sum of squares may have lost terms to underflow.
constexpr double kLeastSafeSquares = 0x1p-900;
/// From this on, a block may hold an integer that fp64 rounds.
constexpr double kLeastInexactSquares = 0x1p106;

/// The dimensions of two views of one shape, in the order that reads their memory best.
class ReadingOrder {
 public:
  ReadingOrder(const TensorView& a, const TensorView& b) {
    if (a.is_contiguous() || b.is_contiguous()) return;
    dimensions_.resize(a.shape.size());
    std::iota(dimensions_.begin(), dimensions_.end(), 0);
    std::ranges::stable_sort(dimensions_, std::greater(),
                             [&](size_t d) { return a.strides[d] + b.strides[d]; });
  }

  Walk walk(const TensorView& view) const {
    if (dimensions_.empty()) return Walk(view);
    return Walk({view.data, view.dtype, ordered(view.shape), ordered(view.strides)});
  }

  /// The index, in the views' own dimensions, of a position of their walks.
  Shape index(int64_t position, const Shape& shape) const {
    if (dimensions_.empty()) return unravel(position, shape);
    const Shape walked = unravel(position, ordered(shape));
    Shape index(shape.size());
    for (size_t d = 0; d < index.size(); ++d) index[dimensions_[d]] = walked[d];
    return index;
  }

 private:
  Shape ordered(const Shape& values) const {
    Shape result;
    for (const size_t d : dimensions_) result.push_back(values[d]);
    return result;
  }

  /// Empty for row-major order.
  std::vector<size_t> dimensions_;
};

/// A comparison whose worst pair is known only by its difference and the start of its block.
struct Tally {
  Comparison totals;
  double greatest = -1;
  int64_t greatest_block = 0;

  void note(double difference, int64_t block) {
    if (difference <= greatest) return;
    greatest = difference;
    greatest_block = block;
  }
};

bool all_zero(const std::byte* bytes, size_t size) {
  return bytes[0] == std::byte{0} && std::memcmp(bytes, bytes + 1, size - 1) == 0;
}

/// Compares block by block with SIMD, and again pair by pair where fp64 was not enough.
class Pass {
 public:
  Pass(const TensorView& candidate, const TensorView& reference, const Tolerance& tolerance,
       double scale)
      : order_(candidate, reference),
        candidate_{order_.walk(candidate), candidate.dtype, 1},
        reference_{order_.walk(reference), reference.dtype, scale},
        shape_(reference.shape),
        tolerance_(tolerance),
        shared_dtype_(candidate.dtype == reference.dtype && simd::reads(reference.dtype) &&
                              scale == 1 && !tolerance.stepped
                          ? reference.dtype
                          : DType::Float64) {}

  Tally over(int64_t first, int64_t last) const {
    Tally tally;
    for (int64_t block = first; block < last; block += kBlock) {
      const int64_t count = std::min(kBlock, last - block);
      if (!add_vectors(block, count, tally)) add_pairs(block, count, tally);
    }
    return tally;
  }

  ElementPair worst_in(int64_t block) const {
    ElementPair worst{.difference = -1};
    int64_t worst_position = block;
    const int64_t count = std::min(kBlock, element_count(shape_) - block);
    for_each_pair(block, count, [&](int64_t position, long double c, long double r) {
      const double apart = difference(c, r);
      if (apart <= worst.difference || agree(c, r)) return;
      worst = {{}, static_cast<double>(c), static_cast<double>(r), apart};
      worst_position = position;
    });
    worst.index = order_.index(worst_position, shape_);
    return worst;
  }

 private:
  struct Side {
    Walk walk;
    DType dtype;
    double scale;

    struct Buffers {
      BlockBuffer gathered;
      std::array<double, kBlock> widened;
    };

    /// A block as adjacent elements of `wanted`, which is its own dtype or Float64.
    const std::byte* block(int64_t first, int64_t count, DType wanted, Buffers& buffers) const {
      const std::byte* own = walk.adjacent(first, count, buffers.gathered);
      if (dtype == wanted && scale == 1) return own;
      simd::widen(own, dtype, count, buffers.widened.data());
      if (scale != 1) {
        for (int64_t i = 0; i < count; ++i) buffers.widened[i] *= scale;
      }
      return reinterpret_cast<const std::byte*>(buffers.widened.data());
    }

    long double value(const std::byte* address) const {
      const long double stored = element_value(address, dtype);
      return scale == 1 ? stored : static_cast<double>(stored) * scale;
    }

    /// Whether fp64 held the values of `block`, and their squares.
    bool fits(double squares, const std::byte* block, int64_t count) const {
      if (!is_floating(dtype) && squares >= kLeastInexactSquares) return false;
      if (squares >= kLeastSafeSquares) return std::isfinite(squares);
      if (squares != 0) return false;
      return (dtype != DType::Float64 && scale == 1) || all_zero(block, count * sizeof(double));
    }
  };

  bool add_vectors(int64_t first, int64_t count, Tally& tally) const {
    Side::Buffers candidate_buffers;
    Side::Buffers reference_buffers;
    const std::byte* c = candidate_.block(first, count, shared_dtype_, candidate_buffers);
    const std::byte* r = reference_.block(first, count, shared_dtype_, reference_buffers);
    const simd::Sums sums = simd::sums(c, r, shared_dtype_, count, tolerance_);
    if (!candidate_.fits(sums.candidate_squares, c, count) ||
        !reference_.fits(sums.reference_squares, r, count) ||
        !std::isfinite(sums.difference_squares)) {
      return false;
    }
    const bool may_have_vanished =
        shared_dtype_ == DType::Float64 && sums.difference_squares < kLeastSafeSquares;
    if (may_have_vanished && std::memcmp(c, r, count * sizeof(double)) != 0) return false;

    Comparison& totals = tally.totals;
    totals.candidate_squares += sums.candidate_squares;
    totals.reference_squares += sums.reference_squares;
    totals.difference_squares += sums.difference_squares;
    totals.difference_dot_reference += sums.difference_dot_reference;
    totals.outside += sums.outside;
    if (sums.outside > 0) tally.note(sums.greatest_outside, first);
    return true;
  }

  void add_pairs(int64_t first, int64_t count, Tally& tally) const {
    Comparison& totals = tally.totals;
    for_each_pair(first, count, [&](int64_t /*position*/, long double c, long double r) {
      const bool finite = std::isfinite(c) && std::isfinite(r);
      if (finite) {
        totals.candidate_squares += c * c;
        totals.reference_squares += r * r;
        totals.difference_squares += (c - r) * (c - r);
        totals.difference_dot_reference += (c - r) * r;
      } else {
        totals.candidate_nonfinite += std::isfinite(c) ? 0 : 1;
        totals.reference_nonfinite += std::isfinite(r) ? 0 : 1;
      }
      if (agree(c, r)) return;
      ++totals.outside;
      totals.nonfinite_outside += finite ? 0 : 1;
      tally.note(difference(c, r), first);
    });
  }

  template <typename Visit>
  void for_each_pair(int64_t first, int64_t count, const Visit& visit) const {
    BlockBuffer candidate_buffer;
    BlockBuffer reference_buffer;
    const std::byte* c = candidate_.walk.adjacent(first, count, candidate_buffer);
    const std::byte* r = reference_.walk.adjacent(first, count, reference_buffer);
    const size_t c_width = size_of(candidate_.dtype);
    const size_t r_width = size_of(reference_.dtype);
    for (int64_t i = 0; i < count; ++i) {
      visit(first + i, candidate_.value(c + i * c_width), reference_.value(r + i * r_width));
    }
  }

  /// Rounded as the SIMD loop rounds it, unless an integer is too large for that loop.
  static double difference(long double c, long double r) {
    if (!std::isfinite(c) || !std::isfinite(r)) return std::numeric_limits<double>::infinity();
    const auto c64 = static_cast<double>(c);
    const auto r64 = static_cast<double>(r);
    return std::abs(c64 == c && r64 == r ? c64 - r64 : static_cast<double>(c - r));
  }

  bool agree(long double c, long double r) const {
    if (std::isnan(c) || std::isnan(r)) {
      return tolerance_.equal_nan && std::isnan(c) && std::isnan(r);
    }
    if (c == r) return true;
    const double apart = difference(c, r);
    return std::isfinite(apart) &&
           apart <= allowance(static_cast<double>(c), static_cast<double>(r));
  }

  double allowance(double c, double r) const {
    if (!tolerance_.stepped) return tolerance_.atol + std::abs(tolerance_.rtol * r);
    const double least = std::min(std::abs(c), std::abs(r));
    const double power = std::isnormal(least) ? std::ldexp(1.0, std::ilogb(least)) : 0;
    return std::max(tolerance_.atol, tolerance_.rtol * power);
  }

  ReadingOrder order_;
  Side candidate_;
  Side reference_;
  const Shape& shape_;
  Tolerance tolerance_;
  /// What the SIMD loop reads from both sides.
  DType shared_dtype_;
};

bool is_valid(const Tolerance& tolerance) {
  return tolerance.rtol >= 0 && std::isfinite(tolerance.rtol) && tolerance.atol >= 0;
}

}  // namespace

Comparison compare(const TensorView& candidate, const TensorView& reference,
                   const Tolerance& tolerance, double scale) {
  if (candidate.shape != reference.shape) {
    fail("cannot compare a tensor of shape {} with one of shape {}", candidate.shape,
         reference.shape);
  }
  if (!is_valid(tolerance)) {
    fail("rtol={} and atol={} are no tolerance: both must be at least 0, and rtol finite",
         tolerance.rtol, tolerance.atol);
  }
  const Pass pass(candidate, reference, tolerance, scale);
  const int64_t count = reference.numel();
  const Chunks chunks(count);
  Tally whole;
  if (chunks.size() <= 1) {
    whole = pass.over(0, count);
  } else {
    std::vector<Tally> parts(chunks.size());
    chunks.for_each([&](int64_t i, int64_t from, int64_t to) { parts[i] = pass.over(from, to); });
    for (const Tally& part : parts) {
      whole.totals.merge(part.totals);
      whole.note(part.greatest, part.greatest_block);
    }
  }
  whole.totals.count = count;
  if (whole.totals.outside > 0) whole.totals.worst = pass.worst_in(whole.greatest_block);
  return std::move(whole.totals);
}

bool identical(const TensorView& a, const TensorView& b) {
  if (a.dtype != b.dtype || a.shape != b.shape) return false;
  if (a.data == b.data && a.strides == b.strides) return true;
  const ReadingOrder order(a, b);
  const Walk walk_a = order.walk(a);
  const Walk walk_b = order.walk(b);
  std::atomic<bool> same = true;
  Chunks(a.numel()).for_each([&](int64_t /*chunk*/, int64_t first, int64_t last) {
    BlockBuffer buffer_a;
    BlockBuffer buffer_b;
    for (int64_t block = first; block < last && same; block += kBlock) {
      const int64_t count = std::min(kBlock, last - block);
      if (std::memcmp(walk_a.adjacent(block, count, buffer_a),
                      walk_b.adjacent(block, count, buffer_b), count * size_of(a.dtype)) != 0) {
        same = false;
      }
    }
  });
  return same;
}

}  // namespace rankwise
