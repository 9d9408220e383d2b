#pragma once

#include <functional>
#include <span>
#include <vector>

#include "common/numeric/compare.h"
#include "common/sharding/region.h"
#include "common/sharding/sharded_tensor.h"

namespace rankwise {

/// What one rank holds of a cell.
struct Replica {
  int rank = 0;
  TensorView values;
};

/// A box of a tensor that no edge of a piece cuts.
struct Cell : Region {
  /// The replicas of each term of a sum. None where the pieces leave a gap.
  std::vector<std::vector<Replica>> terms;
};

/// A sharded tensor cut along every edge of its pieces, so that it can be read without gathering.
class Tiling {
 public:
  explicit Tiling(const ShardedTensor& tensor);

  const Shape& shape() const { return shape_; }
  const std::vector<Cell>& cells() const { return cells_; }
  /// The first cell that no piece covers, or null.
  const Cell* gap() const;

  /// A box of the tensor: in place if one piece holds it, and otherwise in fp64, with the terms
  /// summed and zeros in gaps. Of replicas it reads the first.
  TensorView read(const Shape& origin, const Shape& extent) const;
  TensorView read_all() const { return read(Shape(shape_.size()), shape_); }

 private:
  Shape shape_;
  std::vector<Cell> cells_;
};

/// All of `tensor`, with `padding` where no piece lies.
TensorView read_padded(ShardedTensor tensor, double padding);

/// Visits boxes of modest size that follow one another in row-major order, until `visit` returns
/// false. Returns whether it visited all.
bool for_each_block(const Shape& shape,
                    const std::function<bool(const Shape& origin, const Shape& extent)>& visit);

/// The same over the values of two tensors of one shape, with the row-major position of the first.
using BlockVisitor = std::function<bool(int64_t first, std::span<const double> candidate,
                                        std::span<const double> reference)>;
bool for_each_block(const Tiling& candidate, const Tiling& reference, const BlockVisitor& visit);

/// Compares one cell of `candidate` with the same box of `scale * reference`.
Comparison compare(const Tiling& candidate, const Cell& cell, const Tiling& reference,
                   double scale = 1);
Comparison compare(const Tiling& candidate, const Tiling& reference, double scale = 1);

}  // namespace rankwise
