#include "engine/kernels/activations.h"

#include "engine/kernels/differentiable.h"
#include "engine/kernels/parallel_for.h"
#include "engine/kernels/precision.h"
#include "engine/kernels/simd.h"

namespace rankwise {

at::Tensor gelu_tanh(const at::Tensor& x) {
  if (!takes_fused_path(x)) return at::gelu(x, "tanh");
  return differentiable({x}, [&] {
    const auto input = widened(x).contiguous();
    const auto y = at::empty_like(input);
    const auto slope = at::empty_like(input);
    parallel_for(y.numel(), kGrain, [&](int64_t begin, int64_t end) {
      simd::gelu(input.data_ptr<float>() + begin, y.data_ptr<float>() + begin,
                 slope.data_ptr<float>() + begin, end - begin);
    });
    const at::ScalarType type = x.scalar_type();
    return Differentiated{{y.to(type)}, [=](const Tensors& gradients) {
                            return Tensors{slope.mul_(gradients[0]).to(type)};
                          }};
  })[0];
}

}  // namespace rankwise
