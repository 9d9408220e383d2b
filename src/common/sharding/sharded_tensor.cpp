#include "common/sharding/sharded_tensor.h"

#include <utility>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/sharding/region.h"

namespace rankwise {

ShardedTensor ShardedTensor::of(TensorView whole) {
  ShardedTensor tensor{whole.shape, whole.dtype};
  tensor.pieces.push_back({.origin = Shape(whole.shape.size(), 0), .values = std::move(whole)});
  return tensor;
}

void ShardedTensor::add(int rank, const Shard& shard, const TensorView& local) {
  if (local.shape != shard.local_shape()) {
    fail("rank {} holds shape {} of a tensor of shape {}, where its placement gives it {}", rank,
         local.shape, shard.whole, shard.local_shape());
  }
  if (pieces.empty()) {
    shape = shard.whole;
    dtype = local.dtype;
  } else if (shape != shard.whole) {
    fail("rank {} holds part of a tensor of shape {}, and rank {} of one of shape {}", rank,
         shard.whole, pieces.front().rank, shape);
  }
  for (const Box& box : shard.boxes()) {
    pieces.push_back({rank, box.origin, local.box(box.local_origin, box.shape), shard.term});
  }
}

void ShardedTensor::read(const std::string& name, const Shard& shard,
                         const std::function<void(const Shape&, const TensorView&)>& visit) const {
  if (shard.whole != shape) {
    fail("tensor \"{}\" has shape {}, where {} is needed", printable(name), shape, shard.whole);
  }
  for (const Piece& piece : pieces) {
    if (piece.term == pieces.front().term) continue;
    fail("tensor \"{}\" is held as terms of a sum: reduce it first", printable(name));
  }
  for (const Box& box : shard.boxes()) {
    std::vector<Region> unread = {{box.origin, box.shape}};
    for (const Piece& piece : pieces) {
      for (const Region& part : carve(unread, {piece.origin, piece.values.shape})) {
        Shape local = part.origin_from(box.origin);
        for (size_t d = 0; d < local.size(); ++d) local[d] += box.local_origin[d];
        visit(local, piece.values.box(part.origin_from(piece.origin), part.shape));
      }
    }
    if (!unread.empty()) {
      fail("tensor \"{}\" has a gap: no shard holds {} of its shape {}", printable(name),
           unread.front().text(), shape);
    }
  }
}

}  // namespace rankwise
