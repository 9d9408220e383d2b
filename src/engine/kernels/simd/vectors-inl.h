// What the SIMD kernels share. Highway includes it once for each instruction set. No kernel's bits
// may depend on where an element stands, or on the width of the vectors.
#if defined(RANKWISE_KERNELS_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RANKWISE_KERNELS_VECTORS_INL_H
#undef RANKWISE_KERNELS_VECTORS_INL_H
#else
#define RANKWISE_KERNELS_VECTORS_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>

#include "engine/kernels/simd/elements.h"

HWY_BEFORE_NAMESPACE();
namespace rankwise::simd::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
using Words = hn::RebindToUnsigned<Floats>;
/// A bf16 number's bits for each lane.
using HalfWords = hn::Rebind<uint16_t, Floats>;

HWY_INLINE Vector from_bf16(hn::Vec<HalfWords> bits) {
  return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), bits)));
}

/// To the nearest, and ties to even. Highway's own truncates in some releases.
HWY_INLINE hn::Vec<HalfWords> to_bf16(Vector x) {
  const auto word = [](uint32_t value) HWY_ATTR { return hn::Set(Words(), value); };
  const auto bits = hn::BitCast(Words(), x);
  const auto half = hn::Add(hn::And(hn::ShiftRight<16>(bits), word(1)), word(0x7FFF));
  const auto upper = hn::IfThenElse(hn::RebindMask(Words(), hn::IsNaN(x)), word(0x7FC0),
                                    hn::ShiftRight<16>(hn::Add(bits, half)));
  return hn::DemoteTo(HalfWords(), hn::BitCast(hn::RebindToSigned<Floats>(), upper));
}

/// A run of up to one vector's lanes. A short one goes through a padded copy.
template <typename T, bool kFull>
struct Run {
  using Tag = hn::ScalableTag<T>;
  int64_t start;
  int64_t length;

  template <typename Lane>
  HWY_INLINE auto load(const Lane* values) const {
    const hn::Rebind<Lane, Tag> tag;
    if constexpr (kFull) return hn::LoadU(tag, values + start);
    Lane padded[hn::MaxLanes(Tag())] = {};
    std::copy_n(values + start, length, padded);
    return hn::LoadU(tag, padded);
  }

  HWY_INLINE Vector load(Elements values) const {
    return values.is_bf16 ? from_bf16(load(static_cast<const uint16_t*>(values.data)))
                          : load(static_cast<const float*>(values.data));
  }

  /// `vector`, with zeros past the run's end.
  HWY_INLINE hn::Vec<Tag> masked(hn::Vec<Tag> vector) const {
    return kFull ? vector : hn::IfThenElseZero(hn::FirstN(Tag(), length), vector);
  }

  template <typename Lane>
  HWY_INLINE void store(hn::Vec<hn::Rebind<Lane, Tag>> vector, Lane* values) const {
    const hn::Rebind<Lane, Tag> tag;
    if constexpr (kFull) return hn::StoreU(vector, tag, values + start);
    Lane padded[hn::MaxLanes(Tag())];
    hn::StoreU(vector, tag, padded);
    std::copy_n(padded, length, values + start);
  }

  HWY_INLINE void store(Vector vector, Elements values) const {
    if (values.is_bf16) return store(to_bf16(vector), static_cast<uint16_t*>(values.data));
    store(vector, static_cast<float*>(values.data));
  }
};

template <typename T, typename Body>
HWY_INLINE void for_each_run(int64_t count, const Body& body) {
  const auto lanes = static_cast<int64_t>(hn::Lanes(hn::ScalableTag<T>()));
  int64_t start = 0;
  for (; start + lanes <= count; start += lanes) body(Run<T, true>{start, lanes});
  if (start < count) body(Run<T, false>{start, count - start});
}

constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(Floats()));

HWY_INLINE Vector all(float value) { return hn::Set(Floats(), value); }
HWY_INLINE Vector load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void store(Vector values, float* to) { hn::StoreU(values, Floats(), to); }

/// exp(x) for x <= 0. Highway's own takes NaN to 0, and here it must spread.
HWY_INLINE Vector exp_of_negative(Vector x) {
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Exp(Floats(), x));
}

/// The sum of consecutive vectors of a row. It has 16 interleaved terms whatever the vectors'
/// width, and adds them in halves, for which it makes no difference which term comes first.
class RowSum {
 public:
  HWY_INLINE RowSum() {
    for (Vector& terms : terms_) terms = all(0);
  }

  HWY_INLINE void add(Vector next) {
    const Vector sum = hn::Add(terms_[0], next);
    for (int64_t i = 1; i < kVectors; ++i) terms_[i - 1] = terms_[i];
    terms_[kVectors - 1] = sum;
  }

  HWY_INLINE float total() {
    for (int64_t half = kVectors / 2; half > 0; half /= 2) {
      for (int64_t i = 0; i < half; ++i) terms_[i] = hn::Add(terms_[i], terms_[i + half]);
    }
    return in_halves(Floats(), terms_[0]);
  }

 private:
  static constexpr int64_t kVectors = 16 / kLanes;

  template <typename Tag>
  static HWY_INLINE float in_halves(Tag /*tag*/, hn::Vec<Tag> terms) {
#if HWY_TARGET != HWY_SCALAR
    if constexpr (hn::MaxLanes(Tag()) > 1) {
      const hn::Half<Tag> half;
      return in_halves(half, hn::Add(hn::LowerHalf(half, terms), hn::UpperHalf(half, terms)));
    }
#endif
    return hn::GetLane(terms);
  }

  Vector terms_[kVectors];
};

#if HWY_TARGET != HWY_SCALAR
/// Four floats from each of the lines 0, 4, 8... at `from`.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> load_fours(Tag tag, const float* from, int64_t line_stride) {
  constexpr auto kCount = static_cast<int64_t>(hn::MaxLanes(Tag()));
  if constexpr (kCount <= 4) {
    return hn::LoadU(tag, from);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_fours(half, from + kCount / 2 * line_stride, line_stride),
                       load_fours(half, from, line_stride));
  }
}
#endif

/// Turns a vector of lines, `line_stride` apart, into `words` vectors, `stride` apart. It may read
/// and write three more.
HWY_INLINE void transpose(const float* from, int64_t line_stride, int64_t words, float* to,
                          int64_t stride) {
#if HWY_TARGET == HWY_SCALAR
  (void)line_stride;
  for (int64_t k = 0; k < words; ++k) to[k * stride] = from[k];
#else
  const Floats tag;
  for (int64_t k = 0; k < words; k += 4, to += 4 * stride) {
    const auto line = [&](int64_t i) HWY_ATTR {
      return load_fours(tag, from + i * line_stride + k, line_stride);
    };
    const Vector a = line(0), b = line(1), c = line(2), d = line(3);
    const Vector ac = hn::InterleaveLower(tag, a, c), bd = hn::InterleaveLower(tag, b, d);
    const Vector ac2 = hn::InterleaveUpper(tag, a, c), bd2 = hn::InterleaveUpper(tag, b, d);
    store(hn::InterleaveLower(tag, ac, bd), to);
    store(hn::InterleaveUpper(tag, ac, bd), to + stride);
    store(hn::InterleaveLower(tag, ac2, bd2), to + 2 * stride);
    store(hn::InterleaveUpper(tag, ac2, bd2), to + 3 * stride);
  }
#endif
}

}  // namespace rankwise::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
