#include "engine/kernels/softmax.h"

#include <cmath>
#include <limits>
#include <vector>

#include "common/sharding/shares.h"
#include "engine/kernels/elements.h"
#include "engine/kernels/parallel_for.h"
#include "engine/kernels/precision.h"
#include "engine/kernels/simd/elementwise.h"
#include "engine/kernels/simd/sums.h"

namespace rankwise {

at::Tensor row_maxima(const at::Tensor& scores) {
  if (takes_fused_path(scores)) {
    const auto input = for_kernel(scores);
    const int64_t width = input.size(1);
    auto maxima = at::empty({input.size(0)});
    const simd::Elements x = elements_of(input);
    float* peak = maxima.data_ptr<float>();
    parallel_for(input.size(0), kGrain / (width + 1), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row)
        peak[row] = simd::greatest(x + row * width, width);
    });
    return maxima;
  }
  if (scores.size(1) > 0) return widened(scores.amax(1));
  return widened(scores).new_full({scores.size(0)}, -std::numeric_limits<double>::infinity());
}

std::pair<at::Tensor, at::Tensor> shifted_exponentials(const at::Tensor& scores,
                                                       const at::Tensor& shifts, int64_t leaves) {
  if (!takes_fused_path(scores)) {
    auto exponentials = (widened(scores) - shifts.unsqueeze(1)).exp_().contiguous();
    return {exponentials, exponentials.sum(1)};
  }
  const auto input = for_kernel(scores);
  const int64_t width = input.size(1);
  auto exponentials = at::empty(input.sizes());
  auto sums = at::empty_like(shifts);
  const simd::Elements x = elements_of(input);
  const float* shift = shifts.data_ptr<float>();
  float* y = exponentials.data_ptr<float>();
  float* sum = sums.data_ptr<float>();
  parallel_for(input.size(0), kGrain / (width + 1), [&](int64_t begin, int64_t end) {
    std::vector<float> terms(leaves);
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t leaf = 0; leaf < leaves; ++leaf) {
        const Range own = halved_share(width, leaves, leaf);
        const int64_t start = row * width + own.begin;
        terms[leaf] = simd::shifted_exponentials(x + start, shift[row], y + start, own.size());
      }
      simd::add_in_halves(terms.data(), leaves, 1);
      sum[row] = terms[0];
    }
  });
  return {exponentials, sums};
}

at::Tensor scaled_rows(const at::Tensor& matrix, const at::Tensor& factors, at::ScalarType type) {
  if (!takes_fused_path(matrix)) return matrix.mul_(factors.unsqueeze(1)).to(type);
  const int64_t width = matrix.size(1);
  const auto result = type == at::kBFloat16 ? at::empty_like(matrix, type) : matrix;
  const float* x = matrix.const_data_ptr<float>();
  const auto factor = factors.accessor<float, 1>();
  const simd::Elements y = elements_of(result);
  parallel_for(matrix.size(0), kGrain / (width + 1), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      simd::multiply_all(x + row * width, factor[row], y + row * width, width);
  });
  return result.to(type);
}

at::Tensor summed_loss(const at::Tensor& row_sums, const at::Tensor& margins,
                       const at::Tensor& counts, LeafRows leaf_rows) {
  if (!leaf_rows) return at::where(counts, row_sums.log() - margins, 0).sum(at::kDouble);
  const auto sum = row_sums.accessor<float, 1>();
  const auto margin = margins.accessor<float, 1>();
  const auto is_counted = counts.accessor<bool, 1>();
  std::vector<double> terms(counts.size(0) / *leaf_rows);
  for (int64_t row = 0; row < counts.size(0); ++row) {
    if (is_counted[row]) terms[row / *leaf_rows] += std::log(double{sum[row]}) - margin[row];
  }
  return at::scalar_tensor(sum_in_halves(terms), at::kDouble);
}

}  // namespace rankwise
