#include "engine/kernels/softmax.h"

#include <limits>

#include "engine/kernels/parallel_for.h"
#include "engine/kernels/precision.h"
#include "engine/kernels/simd.h"

namespace rankwise {

at::Tensor row_maxima(const at::Tensor& scores) {
  if (scores.size(1) > 0) return scores.amax(1);
  return scores.new_full({scores.size(0)}, -std::numeric_limits<double>::infinity());
}

std::pair<at::Tensor, at::Tensor> shifted_exponentials(const at::Tensor& scores,
                                                       const at::Tensor& shifts) {
  if (!takes_fused_path(scores)) {
    auto exponentials = (scores - shifts.unsqueeze(1)).exp_().contiguous();
    return {exponentials, exponentials.sum(1)};
  }
  const auto input = scores.contiguous();
  const int64_t width = input.size(1);
  auto exponentials = at::empty_like(input);
  auto sums = at::empty_like(shifts);
  const float* x = input.data_ptr<float>();
  const float* shift = shifts.data_ptr<float>();
  float* y = exponentials.data_ptr<float>();
  float* sum = sums.data_ptr<float>();
  parallel_for(input.size(0), kGrain / (width + 1), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      sum[row] = simd::shifted_exponentials(x + row * width, shift[row], y + row * width, width);
    }
  });
  return {exponentials, sums};
}

}  // namespace rankwise
