#include "engine/kernels/activations.h"

#include "engine/kernels/differentiable.h"
#include "engine/kernels/elements.h"
#include "engine/kernels/parallel_for.h"
#include "engine/kernels/precision.h"
#include "engine/kernels/simd/elementwise.h"

namespace rankwise {
namespace {

/// It may overwrite `slope`.
at::Tensor chained(const at::Tensor& slope, const at::Tensor& gradient) {
  const auto dy = for_kernel(gradient);
  const auto dx = dy.dtype() == slope.dtype() ? slope : at::empty_like(dy);
  parallel_for(dx.numel(), kGrain, [&](int64_t begin, int64_t end) {
    simd::multiply_each(slope.const_data_ptr<float>() + begin, elements_of(dy) + begin,
                        elements_of(dx) + begin, end - begin);
  });
  return dx.to(gradient.scalar_type());
}

at::Tensor activate(simd::Activation kind, const at::Tensor& x) {
  return differentiable({x}, [&] {
    const auto input = for_kernel(x);
    const auto y = at::empty_like(input);
    const auto slope = at::empty(input.sizes());
    parallel_for(y.numel(), kGrain, [&](int64_t begin, int64_t end) {
      simd::activate(kind, elements_of(input) + begin, elements_of(y) + begin,
                     slope.data_ptr<float>() + begin, end - begin);
    });
    return Differentiated{{y.to(x.scalar_type())}, [=](const Tensors& gradients) {
                            return Tensors{chained(slope, gradients[0])};
                          }};
  })[0];
}

}  // namespace

at::Tensor gelu(const at::Tensor& x) {
  return takes_fused_path(x) ? activate(simd::Activation::Gelu, x) : at::gelu(x);
}

at::Tensor gelu_tanh(const at::Tensor& x) {
  return takes_fused_path(x) ? activate(simd::Activation::GeluTanh, x) : at::gelu(x, "tanh");
}

at::Tensor silu(const at::Tensor& x) {
  return takes_fused_path(x) ? activate(simd::Activation::Silu, x) : at::silu(x);
}

}  // namespace rankwise
