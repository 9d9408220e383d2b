#pragma once

#include <vector>

#include "engine/models/config.h"

namespace rankwise {

/// Rotary position embedding, with its frequencies as they are, scaled linearly, as in Llama 3, or
/// by YaRN.
class Rotary {
 public:
  Rotary(const Config& config, int64_t head_dim, double default_theta);

  /// Turns `x`, which is [sequences * length, heads * head_dim]. `positions` is on the host:
  /// [sequences, length], or [1, length] for all alike.
  at::Tensor operator()(const at::Tensor& x, const at::Tensor& positions) const;

 private:
  std::vector<double> frequencies_;
  double amplitude_ = 1;
};

}  // namespace rankwise
