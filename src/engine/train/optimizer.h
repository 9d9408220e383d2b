#pragma once

#include <string>
#include <vector>

#include "engine/kernels/simd/elementwise.h"
#include "engine/parallel/gradients.h"
#include "rankwise/engine.h"

namespace rankwise {

/// The rows of a parameter that this rank updates, under `Parameter::state_placement`.
struct OptimizerSlot {
  ParameterPtr parameter;
  /// In the wide dtype. Where that is the working dtype, a view of the parameter's value.
  at::Tensor master;
  /// Undefined for a frozen parameter, and until they are first needed.
  at::Tensor exp_avg, exp_avg_sq;

  /// The master weight and any moments, under their names in a checkpoint.
  std::vector<std::pair<std::string, at::Tensor>> tensors();
};

/// AdamW, with its state sharded as ZeRO asks.
class Optimizer {
 public:
  /// `initialize(parameter, shard, local)` writes a shard's starting values.
  Optimizer(
      Rank& rank, const std::vector<ParameterPtr>& parameters, const OptimizerOptions& options,
      const std::function<void(const Parameter&, const Shard&, const at::Tensor&)>& initialize);

  /// Applies the update that follows `updates` earlier ones, to a gradient of that whole norm.
  void update(OptimizerSlot& slot, int64_t updates, double grad_norm) const;
  /// Brings the parameters' values up to date with all ranks' master weights.
  void publish(std::span<const Bucket> buckets);

  std::vector<OptimizerSlot>& slots() { return slots_; }

 private:
  void share_rows(const Bucket& bucket);

  Rank& rank_;
  OptimizerOptions options_;
  std::vector<OptimizerSlot> slots_;
};

}  // namespace rankwise
