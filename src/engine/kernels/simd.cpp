#include "engine/kernels/simd.h"

#include <algorithm>

#include "engine/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/simd.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include "engine/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rankwise::simd::HWY_NAMESPACE {

template <typename T>
void adamw_of(const AdamWStep& step, const T* gradient, T* weight, T* exp_avg, T* exp_avg_sq,
              int64_t count) {
  const hn::ScalableTag<T> d;
  const auto all = [&](double value) HWY_ATTR { return hn::Set(d, static_cast<T>(value)); };
  const AdamWStep s = step;
  for_each_run<T>(count, [&](const auto& run) HWY_ATTR {
    const auto g = hn::Mul(run.load(gradient), all(s.gradient_scale));
    const auto m = hn::MulAdd(g, all(1 - s.beta1), hn::Mul(run.load(exp_avg), all(s.beta1)));
    const auto v =
        hn::MulAdd(hn::Mul(g, g), all(1 - s.beta2), hn::Mul(run.load(exp_avg_sq), all(s.beta2)));
    const auto scale = hn::MulAdd(hn::Sqrt(v), all(1 / s.root_correction), all(s.eps));
    const auto decayed = hn::Mul(run.load(weight), all(s.decay));
    run.store(hn::NegMulAdd(hn::Div(m, scale), all(s.step_size), decayed), weight);
    run.store(m, exp_avg);
    run.store(v, exp_avg_sq);
  });
}

void adamw_f32(const AdamWStep& step, const float* g, float* w, float* m, float* v, int64_t count) {
  adamw_of(step, g, w, m, v, count);
}

void adamw_f64(const AdamWStep& step, const double* g, double* w, double* m, double* v,
               int64_t count) {
  adamw_of(step, g, w, m, v, count);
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

// GELU is x * sigmoid(u), where u = kLinear * x + kCubic * x^3 is twice the argument of its tanh.
constexpr float kLinear = 1.5957691216057308F;
constexpr float kCubic = kLinear * 0.044715F;

void gelu(const float* x, float* y, float* slope, int64_t count) {
  for_each_run<float>(count, [&](const auto& run) HWY_ATTR {
    const auto input = run.load(x);
    const auto square = hn::Mul(input, input);
    const auto u = hn::Mul(input, hn::MulAdd(square, all(kCubic), all(kLinear)));
    const auto du = hn::MulAdd(square, all(3 * kCubic), all(kLinear));
    // A NaN spreads through `input`, so the plain Exp will do.
    const auto small = hn::Exp(Floats(), hn::Neg(hn::Abs(u)));
    const auto upper = hn::Div(all(1), hn::Add(all(1), small));
    const auto lower = hn::Mul(small, upper);
    const auto gate = hn::IfThenElse(hn::Lt(u, all(0)), lower, upper);
    run.store(hn::Mul(input, gate), y);
    run.store(hn::MulAdd(hn::Mul(input, hn::Mul(lower, upper)), du, gate), slope);
  });
}

float shifted_exponentials(const float* x, float shift, float* y, int64_t count) {
  constexpr int64_t kBlock = 256;  // short fp32 sums, added in fp64
  double total = 0;
  for (int64_t start = 0; start < count; start += kBlock) {
    auto sum = all(0);
    for_each_run<float>(std::min(kBlock, count - start), [&](const auto& run) HWY_ATTR {
      const auto value = exp_of_negative(hn::Sub(run.load(x + start), all(shift)));
      run.store(value, y + start);
      sum = hn::Add(sum, hn::IfThenElseZero(hn::FirstN(Floats(), run.length), value));
    });
    total += sum_of(sum);
  }
  return static_cast<float>(total);
}

void add_rows(const float* x, float* sums, int64_t rows, int64_t width) {
  constexpr int64_t kBlock = 16;  // rows that are summed in a register before they meet the total
  for (int64_t first = 0; first < rows; first += kBlock) {
    const int64_t last = std::min(first + kBlock, rows);
    for_each_run<float>(width, [&](const auto& run) HWY_ATTR {
      auto sum = all(0);
      for (int64_t row = first; row < last; ++row) sum = hn::Add(sum, run.load(x + row * width));
      run.store(hn::Add(sum, run.load(sums)), sums);
    });
  }
}

}  // namespace rankwise::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rankwise::simd {

HWY_EXPORT(adamw_f32);
HWY_EXPORT(adamw_f64);
HWY_EXPORT(sum_of_squares);
HWY_EXPORT(add_rows);
HWY_EXPORT(gelu);
HWY_EXPORT(shifted_exponentials);

void adamw(const AdamWStep& step, const float* gradient, float* weight, float* exp_avg,
           float* exp_avg_sq, int64_t count) {
  HWY_DYNAMIC_DISPATCH(adamw_f32)(step, gradient, weight, exp_avg, exp_avg_sq, count);
}

void adamw(const AdamWStep& step, const double* gradient, double* weight, double* exp_avg,
           double* exp_avg_sq, int64_t count) {
  HWY_DYNAMIC_DISPATCH(adamw_f64)(step, gradient, weight, exp_avg, exp_avg_sq, count);
}

double sum_of_squares(const float* values, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(sum_of_squares)(values, count);
}

void gelu(const float* x, float* y, float* slope, int64_t count) {
  HWY_DYNAMIC_DISPATCH(gelu)(x, y, slope, count);
}

float shifted_exponentials(const float* x, float shift, float* y, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(shifted_exponentials)(x, shift, y, count);
}

void add_rows(const float* x, float* sums, int64_t rows, int64_t width) {
  HWY_DYNAMIC_DISPATCH(add_rows)(x, sums, rows, width);
}

}  // namespace rankwise::simd
#endif
