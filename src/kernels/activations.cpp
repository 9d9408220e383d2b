#include "kernels/activations.h"

#include <ATen/Parallel.h>

#include "kernels/differentiable.h"
#include "kernels/precision.h"
#include "kernels/simd.h"

namespace rankwise {

at::Tensor gelu_tanh(const at::Tensor& x) {
  if (!takes_fused_path(x)) return at::gelu(x, "tanh");
  return differentiable({x}, [&] {
    const auto input = widened(x).contiguous();
    const auto y = at::empty_like(input);
    at::parallel_for(0, y.numel(), kGrain, [&](int64_t begin, int64_t end) {
      simd::gelu(input.const_data_ptr<float>() + begin, y.data_ptr<float>() + begin, end - begin);
    });
    return Differentiated{{y.to(x.scalar_type())}, [x](const Tensors& gradients) {
                            const auto saved = widened(x).contiguous();
                            const auto dy = widened(gradients[0]).contiguous();
                            const auto dx = at::empty_like(dy);
                            at::parallel_for(
                                0, dx.numel(), kGrain, [&](int64_t begin, int64_t end) {
                                  simd::gelu_backward(saved.const_data_ptr<float>() + begin,
                                                      dy.const_data_ptr<float>() + begin,
                                                      dx.data_ptr<float>() + begin, end - begin);
                                });
                            return Tensors{dx.to(x.scalar_type())};
                          }};
  })[0];
}

}  // namespace rankwise
