#include "engine/kernels/simd/norm.h"

#include <cmath>

#include "engine/kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/simd/norm.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include "engine/kernels/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rankwise::simd::HWY_NAMESPACE {

HWY_INLINE float mean_of(int64_t width, const auto& values) {
  RowSum sum;
  for_each_run<float>(width, [&](const auto& run) HWY_ATTR { sum.add(run.masked(values(run))); });
  return sum.total() / static_cast<float>(width);
}

void normalize(const NormRows& rows, Elements y) {
  const NormRows n = rows;
  for (int64_t i = 0; i < n.count; ++i) {
    const Elements x = n.x + i * n.width;
    const auto plain = [&](const auto& run) HWY_ATTR { return run.load(x); };
    const float mean = n.bias != nullptr ? mean_of(n.width, plain) : 0;
    const auto centred = [&](const auto& run) HWY_ATTR { return hn::Sub(run.load(x), all(mean)); };
    const float variance = mean_of(
        n.width, [&](const auto& run) HWY_ATTR { return hn::Mul(centred(run), centred(run)); });
    const float inverse = 1 / std::sqrt(variance + n.eps);
    for_each_run<float>(n.width, [&](const auto& run) HWY_ATTR {
      const Vector shift = n.bias != nullptr ? run.load(n.bias) : all(0);
      run.store(hn::MulAdd(hn::Mul(centred(run), all(inverse)), run.load(n.weight), shift),
                y + i * n.width);
    });
    n.statistics[2 * i] = mean;
    n.statistics[2 * i + 1] = inverse;
  }
}

void normalize_backward(const NormRows& rows, Elements dy, Elements dx, float* weight_terms) {
  const NormRows n = rows;
  for (int64_t i = 0; i < n.count; ++i) {
    const int64_t row = i * n.width;
    const Vector mean = all(n.statistics[2 * i]);
    const Vector inverse = all(n.statistics[2 * i + 1]);
    const auto unit = [&](const auto& run)
                          HWY_ATTR { return hn::Mul(hn::Sub(run.load(n.x + row), mean), inverse); };
    const auto d_unit = [&](const auto& run)
                            HWY_ATTR { return hn::Mul(run.load(dy + row), run.load(n.weight)); };
    const float shared = n.bias != nullptr ? mean_of(n.width, d_unit) : 0;
    const float along =
        mean_of(n.width, [&](const auto& run) HWY_ATTR { return hn::Mul(d_unit(run), unit(run)); });
    for_each_run<float>(n.width, [&](const auto& run) HWY_ATTR {
      const Vector own = unit(run);
      const Vector across = hn::NegMulAdd(own, all(along), hn::Sub(d_unit(run), all(shared)));
      run.store(hn::Mul(run.load(dy + row), own), weight_terms + row);
      run.store(hn::Mul(across, inverse), dx + row);
    });
  }
}

}  // namespace rankwise::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rankwise::simd {

HWY_EXPORT(normalize);
HWY_EXPORT(normalize_backward);

void normalize(const NormRows& rows, Elements y) { HWY_DYNAMIC_DISPATCH(normalize)(rows, y); }

void normalize_backward(const NormRows& rows, Elements dy, Elements dx, float* weight_terms) {
  HWY_DYNAMIC_DISPATCH(normalize_backward)(rows, dy, dx, weight_terms);
}

}  // namespace rankwise::simd
#endif
