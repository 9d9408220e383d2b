#pragma once

#include <ATen/core/Tensor.h>

namespace rankwise {

/// LayerNorm over each row of a matrix that takes the fused path, or RMSNorm if there is no bias.
class FusedNorm {
 public:
  struct Gradients {
    at::Tensor input;
    /// In fp32. Its rows add up to the weight's gradient.
    at::Tensor weight_terms;
  };

  FusedNorm(const at::Tensor& x, const at::Tensor& bias, double eps);

  at::Tensor forward(const at::Tensor& weight) const;
  Gradients backward(const at::Tensor& weight, const at::Tensor& gradient) const;

 private:
  void for_each_part(const at::Tensor& weight, const auto& work) const;

  at::Tensor x_, bias_, statistics_;
  float eps_;
};

}  // namespace rankwise
