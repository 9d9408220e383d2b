#include "engine/kernels/simd/sums.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "engine/kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/simd/sums.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include "engine/kernels/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rankwise::simd::HWY_NAMESPACE {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

void sum_rows(Elements x, int64_t rows, int64_t width, float* sum) {
  constexpr int64_t kBlock = 16;  // rows that are summed in a register before they meet the total
  std::fill_n(sum, width, 0.0F);
  for (int64_t first = 0; first < rows; first += kBlock) {
    const int64_t last = std::min(first + kBlock, rows);
    for_each_run<float>(width, [=](const auto& run) HWY_ATTR {
      Vector part = all(0);
      for (int64_t row = first; row < last; ++row) part = hn::Add(part, run.load(x + row * width));
      run.store(hn::Add(part, run.load(sum)), sum);
    });
  }
}

void add_to(float* to, const float* from, int64_t count) {
  for_each_run<float>(count, [=](const auto& run) HWY_ATTR {
    run.store(hn::Add(run.load(to), run.load(from)), to);
  });
}

void add_in_halves(float* terms, int64_t count, int64_t width) {
  if (count < 2) return;
  float* const second = terms + (count + 1) / 2 * width;
  add_in_halves(terms, (count + 1) / 2, width);
  add_in_halves(second, count / 2, width);
  add_to(terms, second, width);
}

float greatest(Elements x, int64_t count) {
  const auto greater = [](Vector known, Vector next)
                           HWY_ATTR { return hn::IfThenElse(hn::Gt(next, known), next, known); };
  Vector even = all(-kInfinity);
  Vector odd = even;
  for_each_run<float>(count, [&](const auto& run) HWY_ATTR {
    const Vector next = hn::IfThenElse(hn::FirstN(Floats(), run.length), run.load(x), even);
    const Vector newest = greater(even, next);
    even = odd;
    odd = newest;
  });
  return hn::GetLane(hn::MaxOfLanes(Floats(), hn::Max(even, odd)));
}

float shifted_exponentials(Elements x, float shift, float* y, int64_t count) {
  constexpr int64_t kBlock = 256;  // short fp32 sums, added in fp64
  double total = 0;
  for (int64_t start = 0; start < count; start += kBlock) {
    RowSum sum;
    for_each_run<float>(std::min(kBlock, count - start), [=, &sum](const auto& run) HWY_ATTR {
      const Vector value = exp_of_negative(hn::Sub(run.load(x + start), all(shift)));
      run.store(value, y + start);
      sum.add(run.masked(value));
    });
    total += sum.total();
  }
  return static_cast<float>(total);
}

double sum_of_squares(const float* values, int64_t count) {
  const hn::ScalableTag<double> wide;
  const hn::Rebind<float, decltype(wide)> narrow;
  const auto lanes = static_cast<int64_t>(hn::Lanes(wide));
  auto even = hn::Zero(wide);
  auto odd = hn::Zero(wide);
  int64_t i = 0;
  for (; i + 2 * lanes <= count; i += 2 * lanes) {
    const auto a = hn::PromoteTo(wide, hn::LoadU(narrow, values + i));
    const auto b = hn::PromoteTo(wide, hn::LoadU(narrow, values + i + lanes));
    even = hn::MulAdd(a, a, even);
    odd = hn::MulAdd(b, b, odd);
  }
  double sum = hn::GetLane(hn::SumOfLanes(wide, hn::Add(even, odd)));
  for (; i < count; ++i) sum += static_cast<double>(values[i]) * values[i];
  return sum;
}

float greatest_magnitude(const float* values, int64_t count) {
  // As integers, magnitudes keep their order, and NaNs come after infinity.
  const hn::RebindToSigned<Floats> integers;
  auto peak = hn::Zero(integers);
  for_each_run<float>(count, [&](const auto& run) HWY_ATTR {
    peak = hn::Max(peak, hn::BitCast(integers, hn::Abs(run.load(values))));
  });
  return std::fmin(std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(integers, peak))), kInfinity);
}

unsigned __int128 sum_of_squares_on_grid(const float* values, int64_t count, double scale) {
  constexpr int64_t kBlock = int64_t{1} << (63 - kGridBits);
  constexpr double kWhole = 0x1p52;  // from here on, a double's last bits count in ones
  const hn::ScalableTag<double> wide;
  const hn::Rebind<float, decltype(wide)> narrow;
  const hn::RebindToUnsigned<decltype(wide)> words;
  const auto lanes = static_cast<int64_t>(hn::Lanes(wide));
  unsigned __int128 total = 0;
  int64_t i = 0;
  while (i + lanes <= count) {
    auto sum = hn::Zero(words);
    for (const int64_t end = std::min(i + kBlock, count); i + lanes <= end; i += lanes) {
      const auto x = hn::PromoteTo(wide, hn::LoadU(narrow, values + i));
      const auto rounded = hn::MulAdd(hn::Mul(x, x), hn::Set(wide, scale), hn::Set(wide, kWhole));
      sum = hn::Add(sum, hn::BitCast(words, hn::Xor(rounded, hn::Set(wide, kWhole))));
    }
    total += hn::GetLane(hn::SumOfLanes(words, sum));
  }
  for (; i < count; ++i) total += std::llrint(static_cast<double>(values[i]) * values[i] * scale);
  return total;
}

}  // namespace rankwise::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rankwise::simd {

HWY_EXPORT(sum_rows);
HWY_EXPORT(add_in_halves);
HWY_EXPORT(add_to);
HWY_EXPORT(greatest);
HWY_EXPORT(shifted_exponentials);
HWY_EXPORT(sum_of_squares);
HWY_EXPORT(greatest_magnitude);
HWY_EXPORT(sum_of_squares_on_grid);

void sum_rows(Elements x, int64_t rows, int64_t width, float* sum) {
  HWY_DYNAMIC_DISPATCH(sum_rows)(x, rows, width, sum);
}

void add_in_halves(float* terms, int64_t count, int64_t width) {
  HWY_DYNAMIC_DISPATCH(add_in_halves)(terms, count, width);
}

void add_to(float* to, const float* from, int64_t count) {
  HWY_DYNAMIC_DISPATCH(add_to)(to, from, count);
}

float greatest(Elements x, int64_t count) { return HWY_DYNAMIC_DISPATCH(greatest)(x, count); }

float shifted_exponentials(Elements x, float shift, float* y, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(shifted_exponentials)(x, shift, y, count);
}

double sum_of_squares(const float* values, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(sum_of_squares)(values, count);
}

float greatest_magnitude(const float* values, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(greatest_magnitude)(values, count);
}

unsigned __int128 sum_of_squares_on_grid(const float* values, int64_t count, double scale) {
  return HWY_DYNAMIC_DISPATCH(sum_of_squares_on_grid)(values, count, scale);
}

}  // namespace rankwise::simd
#endif
