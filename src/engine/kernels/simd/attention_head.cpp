#include "engine/kernels/simd/attention_head.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "engine/kernels/simd/scratch.h"
#include "engine/kernels/simd/targets.h"
#include "rankwise/placement.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/simd/attention_head.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include "engine/kernels/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rankwise::simd::HWY_NAMESPACE {

// Products are made of tiles of four rows by two vectors, on copies padded with zeros.
constexpr int64_t kTileRows = 4;
constexpr int64_t kTileColumns = std::max(2 * kLanes, kTileRows);
/// The queries whose weights exist at one time.
constexpr int64_t kBlockRows = 64;

int64_t padded(int64_t count) { return (count + kTileColumns - 1) / kTileColumns * kTileColumns; }

/// A head's rows are too short to be worth a call to memmove.
HWY_INLINE void copy(const float* from, float* to, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(load(from + i), to + i);
  for (; i < count; ++i) to[i] = from[i];
}

/// Four rows of `c` = `a` times `b`, or with `kAdds` +=, summed over `inner`. `a`'s element (i, k)
/// is at i * `a_row` + k * `a_step`.
template <bool kAdds>
HWY_INLINE void multiply_rows(const float* a, int64_t a_row, int64_t a_step, Rows b, Rows c,
                              Range columns, Range inner) {
  for (int64_t j = columns.begin; j < columns.end; j += 2 * kLanes) {
    Vector sums[kTileRows][2];
#pragma GCC unroll 4
    for (int64_t i = 0; i < kTileRows; ++i) {
      sums[i][0] = kAdds ? load(c[i] + j) : all(0);
      sums[i][1] = kAdds ? load(c[i] + j + kLanes) : all(0);
    }
    for (int64_t k = inner.begin; k < inner.end; ++k) {
      const Vector first = load(b[k] + j);
      const Vector second = load(b[k] + j + kLanes);
#pragma GCC unroll 4
      for (int64_t i = 0; i < kTileRows; ++i) {
        const Vector factor = all(a[i * a_row + k * a_step]);
        sums[i][0] = hn::MulAdd(factor, first, sums[i][0]);
        sums[i][1] = hn::MulAdd(factor, second, sums[i][1]);
      }
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < kTileRows; ++i) {
      store(sums[i][0], c[i] + j);
      store(sums[i][1], c[i] + j + kLanes);
    }
  }
}

/// Padded copies of one head's matrices, in the thread's scratch memory.
class Workspace {
 public:
  explicit Workspace(const AttentionHead& head)
      : length_(head.length), width_(head.width), side_(padded(length_)), across_(padded(width_)) {
    constexpr int64_t kMostMatrices = 9;
    thread_local Scratch scratch;
    free_ = scratch.take((kMostMatrices * across_ + 2 * kBlockRows) * long_stride());
  }

  /// With a row for each token.
  Rows blank() { return take(side_, across_); }
  /// With a row for each of a block's queries, and a column for each key.
  Rows block() { return take(kBlockRows, long_stride()); }

  Rows zeros() {
    const Rows rows = blank();
    std::fill_n(rows.data, side_ * across_, 0.0F);
    return rows;
  }

  Rows copy_of(Rows x) {
    const Rows rows = across_ > width_ || side_ > length_ ? zeros() : blank();
    for (int64_t i = 0; i < length_; ++i) copy(x[i], rows[i], width_);
    return rows;
  }

  Rows transpose_of(Rows copied) {
    const Rows columns = take(across_, long_stride());
    for (int64_t i = 0; i < side_; i += kLanes) {
      transpose(copied[i], copied.stride, width_, columns.data + i, columns.stride);
    }
    return columns;
  }

  void deliver(Rows result, Rows out, bool adds = false) const {
    for (int64_t i = 0; i < length_; ++i) {
      if (adds) {
        for (int64_t d = 0; d < width_; ++d) result[i][d] += out[i][d];
      }
      copy(result[i], out[i], width_);
    }
  }

 private:
  /// No power of two, at which a column would fall into one set of the cache.
  int64_t long_stride() const { return side_ + 16; }

  Rows take(int64_t rows, int64_t stride) {
    return {std::exchange(free_, free_ + rows * stride), stride};
  }

  int64_t length_, width_, side_, across_;
  float* free_;
};

/// Which lanes of the vector at `start` lie within `range`.
HWY_INLINE auto within(int64_t start, Range range) {
  const auto below = [&](int64_t end) HWY_ATTR {
    return hn::FirstN(Floats(), static_cast<size_t>(std::clamp<int64_t>(end - start, 0, kLanes)));
  };
  return hn::AndNot(below(range.begin), below(range.end));
}

/// Some consecutive queries, and their products, which skip the keys that none of them sees. Its
/// matrices have a row for each of these queries, in which the keys that it does not see are zero.
class Block {
 public:
  Block(const AttentionHead& head, int64_t first)
      : head_(head),
        first_(first),
        count_(std::min(kBlockRows, head.length - first)),
        first_key_(*std::min_element(head.first_seen + first, head.first_seen + first + count_) /
                   kTileColumns * kTileColumns) {}

  /// Its rows of the head's kept weights, or else `spare`.
  Rows place_of_weights(Rows spare) const {
    const int64_t side = padded(head_.length);
    return head_.weights != nullptr ? Rows{head_.weights + first_ * side, side} : spare;
  }

  /// Its rows of `x` times `columns`.
  void pair_up(Rows x, Rows columns, Rows result) const {
    for (int64_t i = 0; i < count_; i += kTileRows) {
      multiply_rows<false>(x[first_ + i], x.stride, 1, columns, {result[i], result.stride},
                           {first_key_, first_ + i + kTileRows}, {0, head_.width});
    }
  }

  /// Its rows of `result` = `weights` times `x`.
  void mix(Rows weights, Rows x, Rows result) const {
    for (int64_t i = 0; i < count_; i += kTileRows) {
      multiply_rows<false>(weights[i], weights.stride, 1, x, {result[first_ + i], result.stride},
                           {0, head_.width},
                           {first_key_, first_ + std::min(i + kTileRows, count_)});
    }
  }

  /// `result` += the transpose of `weights` times its rows of `x`.
  void mix_transposed(Rows weights, Rows x, Rows result) const {
    for (int64_t j = first_key_; j < first_ + count_; j += kTileRows) {
      multiply_rows<true>(weights.data + j, 1, weights.stride, {x[first_], x.stride},
                          {result[j], result.stride}, {0, head_.width},
                          {std::max<int64_t>(j - first_, 0), count_});
    }
  }

  /// `weights` after dropout, written to `result` if there is any.
  Rows dropped(Rows weights, Rows result) const {
    if (head_.kept == nullptr) return weights;
    const float scale = head_.kept_scale;
    for (int64_t i = 0; i < count_; ++i) {
      const auto* kept = reinterpret_cast<const uint8_t*>(head_.kept) + (first_ + i) * head_.length;
      const float* in = weights[i];
      float* out = result[i];
      const int64_t end = seen_by(i).end;
#pragma omp simd
      for (int64_t j = first_key_; j < end; ++j)
        out[j] = in[j] * (static_cast<float>(kept[j]) * scale);
      std::fill(out + end, out + padded(end), 0.0F);
    }
    return result;
  }

  /// In place.
  void softmax(Rows scores) const {
    const Vector lowest = all(-std::numeric_limits<float>::infinity());
    const Vector scale = all(head_.scale);
    for (int64_t i = 0; i < count_; ++i) {
      float* row = scores[i];
      const Range seen = seen_by(i);
      Vector peak = lowest;
      for (int64_t j = first_key_; j < seen.end; j += kLanes) {
        peak = hn::Max(peak, hn::IfThenElse(within(j, seen), load(row + j), lowest));
      }
      peak = hn::MaxOfLanes(Floats(), peak);
      RowSum sum;
      int64_t end = first_key_;
      for (; end < seen.end; end += kLanes) {
        const auto is_seen = within(end, seen);
        const Vector shifted =
            hn::Mul(hn::IfThenElseZero(is_seen, hn::Sub(load(row + end), peak)), scale);
        const Vector value = hn::IfThenElseZero(is_seen, exp_of_negative(shifted));
        store(value, row + end);
        sum.add(value);
      }
      const Vector inverse = all(1 / sum.total());
      for (int64_t j = first_key_; j < end; j += kLanes) {
        store(hn::Mul(load(row + j), inverse), row + j);
      }
      for (; end < padded(seen.end); end += kLanes) store(all(0), row + end);
    }
  }

  /// Turns the gradient of `weights` into that of the scores, in place.
  void softmax_backward(Rows weights, Rows gradient) const {
    const Vector scale = all(head_.scale);
    for (int64_t i = 0; i < count_; ++i) {
      const float* weight = weights[i];
      float* row = gradient[i];
      const Range seen = seen_by(i);
      RowSum sum;
      for (int64_t j = first_key_; j < seen.end; j += kLanes) {
        sum.add(hn::IfThenElseZero(within(j, seen), hn::Mul(load(weight + j), load(row + j))));
      }
      const Vector mean = all(sum.total());
      for (int64_t j = first_key_; j < padded(seen.end); j += kLanes) {
        const Vector slope =
            hn::Mul(hn::Mul(load(weight + j), scale), hn::Sub(load(row + j), mean));
        store(hn::IfThenElseZero(within(j, seen), slope), row + j);
      }
    }
  }

 private:
  Range seen_by(int64_t i) const { return {head_.first_seen[first_ + i], first_ + i + 1}; }

  const AttentionHead& head_;
  int64_t first_, count_, first_key_;
};

void attend(const AttentionHead& head, Rows output) {
  Workspace work(head);
  const Rows query = work.copy_of(head.query);
  const Rows key_columns = work.transpose_of(work.copy_of(head.key));
  const Rows value = work.copy_of(head.value);
  const Rows mixed = work.blank();
  const Rows spare = work.block();
  for (int64_t first = 0; first < head.length; first += kBlockRows) {
    const Block block(head, first);
    const Rows weights = block.place_of_weights(spare);
    block.pair_up(query, key_columns, weights);
    block.softmax(weights);
    block.mix(block.dropped(weights, spare), value, mixed);
  }
  work.deliver(mixed, output);
}

void attend_backward(const AttentionHead& head, Rows d_output, Rows d_query, Rows d_key,
                     Rows d_value) {
  Workspace work(head);
  const bool recomputes = head.weights == nullptr;
  const Rows query = work.copy_of(head.query);
  const Rows key = work.copy_of(head.key);
  const Rows key_columns = recomputes ? work.transpose_of(key) : Rows{};
  const Rows value_columns = work.transpose_of(work.copy_of(head.value));
  const Rows dy = work.copy_of(d_output);
  const Rows dq = work.blank();
  const Rows dk = work.zeros();
  const Rows dv = work.zeros();
  const Rows spare = work.block();
  const Rows slopes = work.block();
  for (int64_t first = 0; first < head.length; first += kBlockRows) {
    const Block block(head, first);
    const Rows weights = block.place_of_weights(spare);
    if (recomputes) {
      block.pair_up(query, key_columns, weights);
      block.softmax(weights);
    }
    block.mix_transposed(block.dropped(weights, slopes), dy, dv);
    block.pair_up(dy, value_columns, slopes);
    block.softmax_backward(weights, block.dropped(slopes, slopes));
    block.mix(slopes, key, dq);
    block.mix_transposed(slopes, query, dk);
  }
  work.deliver(dq, d_query);
  work.deliver(dk, d_key, !head.is_first_of_key);
  work.deliver(dv, d_value, !head.is_first_of_key);
}

}  // namespace rankwise::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rankwise::simd {

HWY_EXPORT(padded);
HWY_EXPORT(attend);
HWY_EXPORT(attend_backward);

int64_t padded_for_attention(int64_t count) { return HWY_DYNAMIC_DISPATCH(padded)(count); }

void attend(const AttentionHead& head, Rows output) { HWY_DYNAMIC_DISPATCH(attend)(head, output); }

void attend_backward(const AttentionHead& head, Rows d_output, Rows d_query, Rows d_key,
                     Rows d_value) {
  HWY_DYNAMIC_DISPATCH(attend_backward)(head, d_output, d_query, d_key, d_value);
}

}  // namespace rankwise::simd
#endif
