#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "common/sharding/region.h"
#include "common/sharding/sharded_tensor.h"

namespace rankwise {

/// The consecutive elements of a flat buffer that one rank holds.
struct Segment {
  int rank = 0;
  int64_t begin = 0;
  /// Contiguous, and of one dimension.
  TensorView values;

  int64_t end() const { return begin + values.shape[0]; }
};

/// `view` with one dimension, if it is contiguous.
std::optional<TensorView> flattened(const TensorView& view);

/// Adds to `tensor` the pieces of its `region`, whose elements lie in `buffer` from `offset` on.
void add_from_buffer(ShardedTensor& tensor, const Region& region, std::span<const Segment> buffer,
                     int64_t offset);

}  // namespace rankwise
