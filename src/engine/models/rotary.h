#pragma once

#include <memory>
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
  struct Table;
  /// In fp64, [at least `positions`, cosine and sine, 2, half a head]: what multiplies a head's
  /// halves, and what multiplies them swapped.
  at::Tensor factors(int64_t positions) const;

  std::vector<double> frequencies_;
  double amplitude_ = 1;
  std::shared_ptr<Table> table_;
};

}  // namespace rankwise
