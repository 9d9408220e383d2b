#pragma once

#include <functional>
#include <string>
#include <vector>

#include "common/numeric/view.h"
#include "rankwise/placement.h"

namespace rankwise {

/// A rectangular part of a tensor as one rank holds it.
struct Piece {
  int rank = 0;
  Shape origin;
  TensorView values;
  /// Pieces with different terms add up; with the same term, overlaps are replicas.
  int term = 0;
};

/// A whole tensor, given by the pieces that files or ranks hold of it.
struct ShardedTensor {
  Shape shape;
  DType dtype = DType::Float32;
  std::vector<Piece> pieces;

  /// A tensor that is one piece.
  static ShardedTensor of(TensorView whole);

  /// Adds the boxes of `shard`, whose values are `local`.
  void add(int rank, const Shard& shard, const TensorView& local);

  /// Calls `visit(origin within the shard's local tensor, values)` for the parts of the pieces
  /// that lie in `shard`. Throws, naming `name`, if they leave a gap in it.
  void read(const std::string& name, const Shard& shard,
            const std::function<void(const Shape&, const TensorView&)>& visit) const;
};

}  // namespace rankwise
