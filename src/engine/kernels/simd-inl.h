// What the SIMD kernels share. Highway includes it once for each instruction set.
#if defined(RANKWISE_KERNELS_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RANKWISE_KERNELS_SIMD_INL_H
#undef RANKWISE_KERNELS_SIMD_INL_H
#else
#define RANKWISE_KERNELS_SIMD_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>

HWY_BEFORE_NAMESPACE();
namespace rankwise::simd::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

/// A run of up to one vector's lanes. A short one goes through a padded copy.
template <typename T, bool kFull>
struct Run {
  using Tag = hn::ScalableTag<T>;
  int64_t start;
  int64_t length;

  HWY_INLINE hn::Vec<Tag> load(const T* values) const {
    if constexpr (kFull) return hn::LoadU(Tag(), values + start);
    T padded[hn::MaxLanes(Tag())] = {};
    std::copy_n(values + start, length, padded);
    return hn::LoadU(Tag(), padded);
  }

  HWY_INLINE void store(hn::Vec<Tag> vector, T* values) const {
    if constexpr (kFull) return hn::StoreU(vector, Tag(), values + start);
    T padded[hn::MaxLanes(Tag())];
    hn::StoreU(vector, Tag(), padded);
    std::copy_n(padded, length, values + start);
  }
};

template <typename T, typename Body>
HWY_INLINE void for_each_run(int64_t count, const Body& body) {
  const auto lanes = static_cast<int64_t>(hn::Lanes(hn::ScalableTag<T>()));
  int64_t start = 0;
  for (; start + lanes <= count; start += lanes) body(Run<T, true>{start, lanes});
  if (start < count) body(Run<T, false>{start, count - start});
}

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;

HWY_INLINE Vector all(float value) { return hn::Set(Floats(), value); }

/// exp(x) for x <= 0. Highway's own takes NaN to 0, and here it must spread.
HWY_INLINE Vector exp_of_negative(Vector x) {
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Exp(Floats(), x));
}

HWY_INLINE float sum_of(Vector lanes) { return hn::GetLane(hn::SumOfLanes(Floats(), lanes)); }

}  // namespace rankwise::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
