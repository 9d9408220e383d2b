#include "engine/parallel/global_norm.h"

#include <ATen/ATen.h>

#include <cmath>

#include "engine/kernels/optimizer.h"
#include "engine/kernels/simd/sums.h"
#include "engine/parallel/rank.h"

namespace rankwise {
namespace {

using Wide = unsigned __int128;

/// Sends it as digits that are small enough to be summed without a carry.
Wide sum_over(const Group& group, Wide value) {
  constexpr int kDigits = 4;
  const auto digits = at::empty({kDigits}, at::kLong);
  auto* digit = digits.data_ptr<int64_t>();
  for (int i = 0; i < kDigits; ++i) digit[i] = static_cast<uint32_t>(value >> 32 * i);
  group.all_reduce(digits);
  Wide sum = 0;
  for (int i = 0; i < kDigits; ++i) sum += static_cast<Wide>(digit[i]) << 32 * i;
  return sum;
}

}  // namespace

double norm_over(const std::vector<at::Tensor>& parts, const Group& group, c10::Device device) {
  long double squares = 0;
  for (const at::Tensor& part : parts) squares += sum_of_squares(part);
  return std::sqrt(sum_over(group, static_cast<double>(squares), device));
}

double norm_on_grid(const std::vector<at::Tensor>& parts, const Group& group) {
  const auto peaks = at::zeros({1});
  float& peak = *peaks.data_ptr<float>();
  for (const at::Tensor& part : parts) {
    peak = std::max(peak, simd::greatest_magnitude(part.const_data_ptr<float>(), part.numel()));
  }
  group.all_reduce(peaks, Reduction::Max);
  if (peak == 0 || std::isinf(peak)) return peak;
  const double scale = std::ldexp(1.0, simd::kGridBits - 2 * (std::ilogb(peak) + 1));
  Wide squares = 0;
  for (const at::Tensor& part : parts) {
    squares += simd::sum_of_squares_on_grid(part.const_data_ptr<float>(), part.numel(), scale);
  }
  return std::sqrt(static_cast<double>(sum_over(group, squares)) / scale);
}

}  // namespace rankwise
