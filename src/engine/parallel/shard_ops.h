#pragma once

#include <ATen/core/Tensor.h>

#include "common/base/random.h"
#include "rankwise/placement.h"

namespace rankwise {

/// The view of `tensor` that starts at `origin` and has shape `extent`.
at::Tensor box_of(const at::Tensor& tensor, const Shape& origin, const Shape& extent);

/// Copies `shard`'s part of `whole` into `local`, reading nothing else.
void copy_shard(const at::Tensor& whole, const Shard& shard, const at::Tensor& local);

// These draw by index in the whole tensor, so the shards of any layout fit together.

/// Normal values in fp32, on the CPU.
at::Tensor random_normal(const Shard& shard, RandomKey key, double std);
/// Booleans that are false with `probability`, on the CPU.
at::Tensor random_mask(const Shard& shard, RandomKey key, double probability);

/// What dropout multiplies the elements by that it keeps.
inline double survivor_scale(double probability) {
  return probability < 1 ? 1 / (1 - probability) : 0;
}

}  // namespace rankwise
