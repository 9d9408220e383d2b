#pragma once

#include <compare>
#include <cstdint>
#include <vector>

namespace rankwise {

using Shape = std::vector<int64_t>;

/// One direction through the ranks of a job: `size` ranks, `stride` apart.
struct Axis {
  int size = 1;
  int stride = 1;

  /// Where `rank` stands on this axis: its local rank in the group along it.
  int coordinate(int rank) const { return rank / stride % size; }
  /// The group along this axis that contains `rank`, in local-rank order.
  std::vector<int> members(int rank) const;

  auto operator<=>(const Axis&) const = default;
};

/// The indices from `begin` up to, and without, `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

/// One dimension dealt out along an axis. Shares differ by at most one unit; the first are larger.
struct Split {
  Axis axis;
  int dim = 0;
  /// Indices that stay together, such as an attention head's.
  int64_t unit = 1;
  /// Equal fused parts, such as query, key and value, of which each is split by itself.
  int blocks = 1;
  /// If positive, in place of those two: each run of this many indices, such as a sequence, is cut
  /// in two pieces a rank. They are dealt out and back, so that rank 0 has the first and the last.
  int64_t zigzag = 0;
  /// Deals by halving, so that a share among few ranks is that of its neighbours among more.
  bool halves = false;

  bool operator==(const Split&) const = default;
};

/// A rectangular part of a whole tensor, and where a rank keeps it.
struct Box {
  Shape origin;
  Shape local_origin;
  Shape shape;
};

/// What one rank holds of a whole tensor: along each dimension, these ranges end to end.
struct Shard {
  Shape whole;
  std::vector<std::vector<Range>> ranges;
  /// Shards with different terms add up to the tensor; with the same term, overlaps are replicas.
  int term = 0;

  Shape local_shape() const;
  /// The parts that are not empty.
  std::vector<Box> boxes() const;
};

/// How a tensor lies on the ranks. Along an axis that is not named here, it is replicated.
struct Placement {
  /// Applied in order, each to what the ones before left.
  std::vector<Split> splits;
  /// Along these, each rank holds one term of a sum.
  std::vector<Axis> partial;

  /// `rank`'s part of a tensor of shape `whole`.
  Shard shard(const Shape& whole, int rank) const;

  bool operator==(const Placement&) const = default;
};

}  // namespace rankwise
