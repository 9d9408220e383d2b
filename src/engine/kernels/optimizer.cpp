#include "engine/kernels/optimizer.h"

#include <ATen/Dispatch.h>

#include "engine/kernels/elements.h"
#include "engine/kernels/parallel_for.h"
#include "engine/kernels/precision.h"
#include "engine/kernels/simd/sums.h"

namespace rankwise {

void adamw_update(const simd::AdamWStep& step, const at::Tensor& gradient, const at::Tensor& weight,
                  const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq) {
  if (!weight.is_cpu()) {
    const auto g = gradient * step.gradient_scale;
    exp_avg.mul_(step.beta1).add_(g, 1 - step.beta1);
    exp_avg_sq.mul_(step.beta2).addcmul_(g, g, 1 - step.beta2);
    const auto scale = exp_avg_sq.sqrt().div_(step.root_correction).add_(step.eps);
    weight.mul_(step.decay).addcdiv_(exp_avg, scale, -step.step_size);
    return;
  }
  AT_DISPATCH_FLOATING_TYPES(weight.scalar_type(), "adamw_update", [&] {
    parallel_for(weight.numel(), kGrain, [&](int64_t begin, int64_t end) {
      const auto at = [&](const at::Tensor& tensor) { return tensor.data_ptr<scalar_t>() + begin; };
      simd::adamw(step, at(gradient), at(weight), at(exp_avg), at(exp_avg_sq), end - begin);
    });
  });
}

void round_master(const at::Tensor& master, const at::Tensor& value) {
  if (!value.is_cpu() || value.scalar_type() != at::kBFloat16) {
    value.copy_(master);
    return;
  }
  parallel_for(value.numel(), kGrain, [&](int64_t begin, int64_t end) {
    simd::multiply_all(master.const_data_ptr<float>() + begin, 1, elements_of(value) + begin,
                       end - begin);
  });
}

double sum_of_squares(const at::Tensor& values) {
  if (!takes_fused_path(values)) return values.to(at::kDouble).square().sum().item<double>();
  const auto wide = widened(values);
  double sum = 0;
  for (int64_t start = 0; start < wide.numel(); start += kGrain) {  // short sums round less
    sum += simd::sum_of_squares(wide.data_ptr<float>() + start,
                                std::min(kGrain, wide.numel() - start));
  }
  return sum;
}

}  // namespace rankwise
