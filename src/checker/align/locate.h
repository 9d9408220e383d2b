#pragma once

#include <optional>
#include <vector>

#include "common/sharding/sharded_tensor.h"

// Finds where a rank's tensor lies in the reference's, from a sample of their values. What is found
// here is only a proposal: the tensors are then compared in full.
namespace rankwise {

/// How a rank was seen to hold one dimension of some tensor.
struct Cut {
  int64_t whole = 0;
  /// More than the ranges hold, if it is padded.
  int64_t local = 0;
  std::vector<Range> ranges;

  bool operator==(const Cut&) const = default;
};

/// The dimensions of `shard` that are not simply whole.
std::vector<Cut> cuts_of(const Shard& shard, const Shape& local);

/// The shard of the shape `local`, where only `cuts` suggest one: each dimension is cut as the
/// first of its own lengths, or else as the fewest fused blocks of another.
std::optional<Shard> cut_like(const std::vector<Cut>& cuts, const Shape& local, const Shape& whole);

struct Search {
  /// The relative error within which values are the same.
  double tolerance = 0;
  /// Tried before the usual ways to cut.
  std::vector<Cut> hints;
  /// Whether the first dimension may be in another order even where it is whole.
  bool reorders = false;
};

/// The shard of `whole` that has the values of `local`. One dimension may hold any indices in any
/// order, and end in padding, which the shard leaves out.
std::optional<Shard> locate(const TensorView& local, const TensorView& whole, const Search& search);

/// Of the usual shards, the one that `local` is most like, for a tensor that is wrong or partial.
std::optional<Shard> likeliest(const TensorView& local, const TensorView& whole,
                               const std::vector<Cut>& hints);

/// Whether all its elements are equal, so that its values say nothing about its place.
bool is_constant(const TensorView& values);

/// Whether `local` seems to be `shard` of `whole`.
bool resembles(const TensorView& local, const TensorView& whole, const Shard& shard,
               double tolerance);
/// The cosine between the two.
double likeness(const TensorView& local, const TensorView& whole, const Shard& shard);

/// Adds `local` to `tensor`, without its padding.
void add_unpadded(ShardedTensor& tensor, int rank, const Shard& shard, const TensorView& local);

}  // namespace rankwise
