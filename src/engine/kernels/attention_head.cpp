#include "engine/kernels/attention_head.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <vector>

#include "engine/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/attention_head.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include "engine/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rankwise::simd::HWY_NAMESPACE {

// Products are made of tiles of four rows by two vectors, on copies padded with zeros.
constexpr int64_t kTileRows = 4;

HWY_INLINE int64_t lanes() { return static_cast<int64_t>(hn::Lanes(Floats())); }
HWY_INLINE Vector load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void store(Vector values, float* to) { hn::StoreU(values, Floats(), to); }

/// A head's rows are too short to be worth a call to memmove.
HWY_INLINE void copy(const float* from, float* to, int64_t count) {
  int64_t i = 0;
  for (; i + lanes() <= count; i += lanes()) store(load(from + i), to + i);
  for (; i < count; ++i) to[i] = from[i];
}

int64_t padded(int64_t count) {
  const int64_t tile = std::max(2 * lanes(), kTileRows);
  return (count + tile - 1) / tile * tile;
}

/// Four rows of `c` = `a` times `b`, summed over `begin` <= k < `end`, where `a`'s element (i, k)
/// is at i * `a_row` + k * `a_step`.
HWY_INLINE void multiply_rows(const float* a, int64_t a_row, int64_t a_step, Rows b, Rows c,
                              int64_t columns, int64_t begin, int64_t end) {
  const int64_t n = lanes();
  for (int64_t j = 0; j < columns; j += 2 * n) {
    Vector l0 = all(0), l1 = l0, l2 = l0, l3 = l0, r0 = l0, r1 = l0, r2 = l0, r3 = l0;
    for (int64_t k = begin; k < end; ++k) {
      const Vector left = load(b.data + k * b.stride + j);
      const Vector right = load(b.data + k * b.stride + j + n);
      const auto add = [&](int64_t i, Vector& l, Vector& r) HWY_ATTR {
        const Vector factor = all(a[i * a_row + k * a_step]);
        l = hn::MulAdd(factor, left, l);
        r = hn::MulAdd(factor, right, r);
      };
      add(0, l0, r0);
      add(1, l1, r1);
      add(2, l2, r2);
      add(3, l3, r3);
    }
    const auto put = [&](int64_t i, const Vector& l, const Vector& r) HWY_ATTR {
      store(l, c.data + i * c.stride + j);
      store(r, c.data + i * c.stride + j + n);
    };
    put(0, l0, r0);
    put(1, l1, r1);
    put(2, l2, r2);
    put(3, l3, r3);
  }
}

/// The products of one head, which skip the upper triangle of its squares.
class Workspace {
 public:
  explicit Workspace(const AttentionHead& head)
      : head_(head), side_(padded(head.length)), width_(padded(head.width)) {
    thread_local std::vector<float> memory;
    memory.resize(std::max<size_t>(memory.size(), side_ * (3 * width_ + side_)));
    features_ = {memory.data(), width_};
    transposed_ = {features_.data + side_ * width_, side_};
    result_ = {transposed_.data + side_ * width_, width_};
    square = {result_.data + side_ * width_, side_};
  }

  /// The lower triangle of `x` times the transpose of `y`.
  void pair_up(Rows x, Rows y, Rows triangle) {
    pack(x);
    for (int64_t d = 0; d < head_.width; ++d) {
      float* row = transposed_.data + d * side_;
      for (int64_t i = 0; i < head_.length; ++i) row[i] = y.data[i * y.stride + d];
      std::fill(row + head_.length, row + side_, 0.0F);
    }
    for (int64_t i = 0; i < head_.length; i += kTileRows) {
      multiply_rows(from(features_, i).data, width_, 1, transposed_, from(triangle, i),
                    i + kTileRows, 0, head_.width);
    }
  }

  /// `triangle` times `x`.
  void mix(Rows triangle, Rows x, Rows out) {
    pack(x);
    for (int64_t i = 0; i < head_.length; i += kTileRows) {
      multiply_rows(from(triangle, i).data, side_, 1, features_, from(result_, i), width_, 0,
                    std::min(i + kTileRows, head_.length));
    }
    unpack(out, false);
  }

  /// The transpose of `triangle` times `x`.
  void mix_transposed(Rows triangle, Rows x, Rows out, bool adds) {
    pack(x);
    for (int64_t j = 0; j < head_.length; j += kTileRows) {
      multiply_rows(triangle.data + j, 1, side_, features_, from(result_, j), width_, j,
                    head_.length);
    }
    unpack(out, adds);
  }

  /// `triangle` after dropout, written to `square` if there is any.
  Rows dropped(Rows triangle) const {
    if (head_.kept == nullptr) return triangle;
    for (int64_t i = 0; i < head_.length; ++i) {
      const float* in = from(triangle, i).data;
      const auto* kept = reinterpret_cast<const uint8_t*>(head_.kept) + i * head_.length;
      float* out = from(square, i).data;
      for (int64_t j = 0; j <= i; ++j) {
        out[j] = in[j] * (static_cast<float>(kept[j]) * head_.kept_scale);
      }
      std::fill(out + i + 1, out + padded(i + 1), 0.0F);
    }
    return square;
  }

  static Rows from(Rows rows, int64_t first) {
    return {rows.data + first * rows.stride, rows.stride};
  }

  Rows square{};

 private:
  void pack(Rows x) {
    if (width_ > head_.width || side_ > head_.length) {
      std::fill_n(features_.data, side_ * width_, 0.0F);
    }
    for (int64_t i = 0; i < head_.length; ++i) {
      copy(from(x, i).data, from(features_, i).data, head_.width);
    }
  }

  void unpack(Rows out, bool adds) const {
    for (int64_t i = 0; i < head_.length; ++i) {
      const float* in = from(result_, i).data;
      float* to = from(out, i).data;
      if (adds) {
        for (int64_t d = 0; d < head_.width; ++d) to[d] += in[d];
      } else {
        copy(in, to, head_.width);
      }
    }
  }

  const AttentionHead& head_;
  int64_t side_, width_;
  Rows features_{}, transposed_{}, result_{};
};

/// Which lanes of the vector at `start` lie among the first `count` elements.
HWY_INLINE auto among(int64_t start, int64_t count) {
  return hn::FirstN(Floats(), static_cast<size_t>(std::max<int64_t>(count - start, 0)));
}

/// Of the first `count` scores, in place. The rest of their last tile becomes zero.
void softmax(float* row, int64_t count, float scale) {
  const Vector lowest = all(-std::numeric_limits<float>::infinity());
  Vector peak = lowest;
  for (int64_t j = 0; j < count; j += lanes()) {
    peak = hn::Max(peak, hn::IfThenElse(among(j, count), load(row + j), lowest));
  }
  peak = hn::MaxOfLanes(Floats(), peak);
  Vector sum = all(0);
  int64_t end = 0;
  for (; end < count; end += lanes()) {
    const Vector shifted =
        hn::IfThenElseZero(among(end, count), hn::Mul(hn::Sub(load(row + end), peak), all(scale)));
    const Vector value = hn::IfThenElseZero(among(end, count), exp_of_negative(shifted));
    store(value, row + end);
    sum = hn::Add(sum, value);
  }
  const Vector inverse = all(1 / sum_of(sum));
  for (int64_t j = 0; j < end; j += lanes()) store(hn::Mul(load(row + j), inverse), row + j);
  for (; end < padded(count); end += lanes()) store(all(0), row + end);
}

/// Turns the gradient of a row of `weights` into that of its scores, in place.
void softmax_backward(const float* weights, float* row, int64_t count, float scale) {
  Vector sum = all(0);
  for (int64_t j = 0; j < count; j += lanes()) {
    sum = hn::MulAdd(load(weights + j), hn::IfThenElseZero(among(j, count), load(row + j)), sum);
  }
  const Vector mean = all(sum_of(sum));
  for (int64_t j = 0; j < padded(count); j += lanes()) {
    const Vector slope =
        hn::Mul(hn::Mul(load(weights + j), all(scale)), hn::Sub(load(row + j), mean));
    store(hn::IfThenElseZero(among(j, count), slope), row + j);
  }
}

void attend(const AttentionHead& head, Rows output) {
  Workspace work(head);
  const Rows weights{head.weights, padded(head.length)};
  work.pair_up(head.query, head.key, weights);
  for (int64_t i = 0; i < head.length; ++i) {
    softmax(Workspace::from(weights, i).data, i + 1, head.scale);
  }
  work.mix(work.dropped(weights), head.value, output);
}

void attend_backward(const AttentionHead& head, Rows d_output, Rows d_query, Rows d_key,
                     Rows d_value) {
  Workspace work(head);
  const Rows weights{head.weights, padded(head.length)};
  work.mix_transposed(work.dropped(weights), d_output, d_value, !head.is_first_of_key);
  work.pair_up(d_output, head.value, work.square);
  const Rows slopes = work.dropped(work.square);
  for (int64_t i = 0; i < head.length; ++i) {
    softmax_backward(Workspace::from(weights, i).data, Workspace::from(slopes, i).data, i + 1,
                     head.scale);
  }
  work.mix(slopes, head.key, d_query);
  work.mix_transposed(slopes, head.query, d_key, !head.is_first_of_key);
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
