#include "engine/kernels/simd/elementwise.h"

#include "engine/kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/simd/elementwise.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include "engine/kernels/simd/vectors-inl.h"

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

/// What an activation multiplies its input by, and the derivative of that.
struct Gate {
  Vector value, slope;
};

// A NaN spreads through the input itself, so the plain Exp will do in these.
HWY_INLINE Gate sigmoid(Vector x) {
  const Vector small = hn::Exp(Floats(), hn::Neg(hn::Abs(x)));
  const Vector upper = hn::Div(all(1), hn::Add(all(1), small));
  const Vector lower = hn::Mul(small, upper);
  return {hn::IfThenElse(hn::Lt(x, all(0)), lower, upper), hn::Mul(lower, upper)};
}

/// (1 + tanh(u)) / 2 is the sigmoid of 2u.
HWY_INLINE Gate tanh_gate(Vector x) {
  constexpr float kLinear = 1.5957691216057308F;
  constexpr float kCubic = kLinear * 0.044715F;
  const Vector square = hn::Mul(x, x);
  const Gate gate = sigmoid(hn::Mul(x, hn::MulAdd(square, all(kCubic), all(kLinear))));
  return {gate.value, hn::Mul(gate.slope, hn::MulAdd(square, all(3 * kCubic), all(kLinear)))};
}

/// The normal distribution. Its tail is t p(t) exp(-x^2 / 2) for t = 1 / (1 + 0.3 |x|), where p was
/// fitted to a relative error of 2e-8.
HWY_INLINE Gate normal_gate(Vector x) {
  constexpr float kHighestFirst[] = {-0.0207763836F, 0.113129534F,  -0.229518533F, 0.193082675F,
                                     -0.0801321715F, 0.0963378251F, 0.0783953741F, 0.110219911F,
                                     0.119575329F,   0.119686432F};
  constexpr float kDensityAtZero = 0.3989422804014327F;
  const Vector t = hn::Div(all(1), hn::MulAdd(hn::Abs(x), all(0.3F), all(1)));
  Vector p = all(0);
  for (const float coefficient : kHighestFirst) p = hn::MulAdd(p, t, all(coefficient));
  const Vector bell = hn::Exp(Floats(), hn::Mul(hn::Mul(x, x), all(-0.5F)));
  const Vector tail = hn::Mul(hn::Mul(t, p), bell);
  return {hn::IfThenElse(hn::Lt(x, all(0)), tail, hn::Sub(all(1), tail)),
          hn::Mul(bell, all(kDensityAtZero))};
}

template <Gate (*kGate)(Vector)>
void gated(Elements x, Elements y, float* slope, int64_t count) {
  for_each_run<float>(count, [=](const auto& run) HWY_ATTR {
    const Vector input = run.load(x);
    const Gate gate = kGate(input);
    run.store(hn::Mul(input, gate.value), y);
    run.store(hn::MulAdd(input, gate.slope, gate.value), slope);
  });
}

void activate(Activation kind, Elements x, Elements y, float* slope, int64_t count) {
  switch (kind) {
    case Activation::Gelu:
      return gated<normal_gate>(x, y, slope, count);
    case Activation::GeluTanh:
      return gated<tanh_gate>(x, y, slope, count);
    case Activation::Silu:
      return gated<sigmoid>(x, y, slope, count);
  }
}

void multiply_each(const float* x, Elements factors, Elements y, int64_t count) {
  for_each_run<float>(count, [=](const auto& run) HWY_ATTR {
    run.store(hn::Mul(run.load(x), run.load(factors)), y);
  });
}

void multiply_all(const float* x, float factor, Elements y, int64_t count) {
  for_each_run<float>(
      count, [=](const auto& run) HWY_ATTR { run.store(hn::Mul(run.load(x), all(factor)), y); });
}

}  // namespace rankwise::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rankwise::simd {

HWY_EXPORT(adamw_f32);
HWY_EXPORT(adamw_f64);
HWY_EXPORT(activate);
HWY_EXPORT(multiply_each);
HWY_EXPORT(multiply_all);

void adamw(const AdamWStep& step, const float* gradient, float* weight, float* exp_avg,
           float* exp_avg_sq, int64_t count) {
  HWY_DYNAMIC_DISPATCH(adamw_f32)(step, gradient, weight, exp_avg, exp_avg_sq, count);
}

void adamw(const AdamWStep& step, const double* gradient, double* weight, double* exp_avg,
           double* exp_avg_sq, int64_t count) {
  HWY_DYNAMIC_DISPATCH(adamw_f64)(step, gradient, weight, exp_avg, exp_avg_sq, count);
}

void activate(Activation kind, Elements x, Elements y, float* slope, int64_t count) {
  HWY_DYNAMIC_DISPATCH(activate)(kind, x, y, slope, count);
}

void multiply_each(const float* x, Elements factors, Elements y, int64_t count) {
  HWY_DYNAMIC_DISPATCH(multiply_each)(x, factors, y, count);
}

void multiply_all(const float* x, float factor, Elements y, int64_t count) {
  HWY_DYNAMIC_DISPATCH(multiply_all)(x, factor, y, count);
}

}  // namespace rankwise::simd
#endif
