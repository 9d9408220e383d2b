#include "engine/kernels/norm.h"

#include "engine/kernels/elements.h"
#include "engine/kernels/parallel_for.h"
#include "engine/kernels/precision.h"
#include "engine/kernels/simd/norm.h"

namespace rankwise {

FusedNorm::FusedNorm(const at::Tensor& x, const at::Tensor& bias, double eps)
    : x_(x.contiguous()),
      bias_(bias.defined() ? bias.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true) : bias),
      statistics_(at::empty({x.size(0), 2})),
      eps_(static_cast<float>(eps)) {}

/// Calls `work(rows, offset)`, where the offset is that of the rows' first element.
void FusedNorm::for_each_part(const at::Tensor& weight, const auto& work) const {
  const auto x = for_kernel(x_);
  const auto scales = widened(weight).contiguous();
  const int64_t width = x.size(1);
  parallel_for(x.size(0), kGrain / (width + 1), [&](int64_t begin, int64_t end) {
    work(simd::NormRows{.count = end - begin,
                        .width = width,
                        .eps = eps_,
                        .x = elements_of(x) + begin * width,
                        .weight = scales.const_data_ptr<float>(),
                        .bias = bias_.defined() ? bias_.const_data_ptr<float>() : nullptr,
                        .statistics = statistics_.data_ptr<float>() + 2 * begin},
         begin * width);
  });
}

at::Tensor FusedNorm::forward(const at::Tensor& weight) const {
  const auto y = at::empty(x_.sizes(), kernel_type(x_.scalar_type()));
  for_each_part(weight, [&](const simd::NormRows& rows, int64_t offset) {
    simd::normalize(rows, elements_of(y) + offset);
  });
  return y.to(x_.scalar_type());
}

FusedNorm::Gradients FusedNorm::backward(const at::Tensor& weight,
                                         const at::Tensor& gradient) const {
  const auto dy = for_kernel(gradient);
  const auto dx = at::empty(x_.sizes(), kernel_type(x_.scalar_type()));
  const auto weight_terms = at::empty(x_.sizes());
  for_each_part(weight, [&](const simd::NormRows& rows, int64_t offset) {
    simd::normalize_backward(rows, elements_of(dy) + offset, elements_of(dx) + offset,
                             weight_terms.data_ptr<float>() + offset);
  });
  return {dx.to(x_.scalar_type()), weight_terms};
}

}  // namespace rankwise
