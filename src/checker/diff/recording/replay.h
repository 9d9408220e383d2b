#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "checker/recording/recording.h"
#include "common/sharding/sharded_tensor.h"

namespace rankwise::recording {

/// Tensors by their slot in an optimizer's state. The weight's own is "".
template <typename Tensor>
using Slots = std::map<std::string, Tensor>;

/// The state that SGD, Adam and AdamW keep.
inline constexpr std::array kStateSlots{"momentum_buffer", "exp_avg", "exp_avg_sq",
                                        "max_exp_avg_sq"};

struct Replayed {
  TensorView values;
  /// How far the rounding of the gradient inside the optimizer can move them, in L2.
  double slack = 0;
};

bool is_replayable(const OptimizerSettings& settings);

/// One step of SGD, Adam or AdamW as torch.optim defines it, in fp64. State that is absent from
/// `before` starts as it does in torch.
Slots<Replayed> replay(const OptimizerSettings& settings, const Slots<ShardedTensor>& before,
                       const ShardedTensor& gradient);

}  // namespace rankwise::recording
