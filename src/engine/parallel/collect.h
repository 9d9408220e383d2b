#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "common/sharding/sharded_tensor.h"
#include "rankwise/group.h"
#include "rankwise/placement.h"

namespace rankwise {

/// A rank's part of a named tensor.
struct LocalTensor {
  std::string name;
  Placement placement;
  /// What the placement is evaluated at: the rank, moved along the microbatch axis for activations.
  int position = 0;
  at::Tensor values;
};

struct TensorRequest {
  std::string name;
  Shape shape;

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(TensorRequest, name, shape)
};

/// Brings all ranks' parts to rank 0, a few tensors at a time. Only there are `wanted` read and
/// `visit(index in wanted, tensor)` called, in order; a tensor that nobody holds has no pieces.
void collect(const Group& everyone, c10::Device device, const std::vector<LocalTensor>& locals,
             const std::vector<TensorRequest>& wanted,
             const std::function<void(size_t, const ShardedTensor&)>& visit);

/// Fills `local`, which holds `shard`, from the pieces of `tensor`.
void read_shard(const std::string& name, const ShardedTensor& tensor, const Shard& shard,
                const at::Tensor& local);

}  // namespace rankwise
