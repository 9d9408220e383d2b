#include "rankwise/placement.h"

#include "common/base/fail.h"
#include "common/sharding/shares.h"

namespace rankwise {
namespace {

int64_t length_of(const std::vector<Range>& ranges) {
  int64_t length = 0;
  for (const Range& range : ranges) length += range.size();
  return length;
}

/// Appends the indices that stand at positions `local` when `ranges` are laid end to end.
void append_part(const std::vector<Range>& ranges, Range local, std::vector<Range>& kept) {
  int64_t offset = 0;
  for (const Range& range : ranges) {
    const Range part{range.begin + std::max<int64_t>(local.begin - offset, 0),
                     range.begin + std::min(local.end - offset, range.size())};
    offset += range.size();
    if (part.size() <= 0) continue;
    if (!kept.empty() && kept.back().end == part.begin) {
      kept.back().end = part.end;
    } else {
      kept.push_back(part);
    }
  }
}

std::vector<Range> zigzag_of(const std::vector<Range>& ranges, const Split& split, int index) {
  std::vector<Range> kept;
  const int64_t length = length_of(ranges);
  if (length % split.zigzag != 0) {
    fail("cannot split {} indices in runs of {}: that must divide them", length, split.zigzag);
  }
  for (int64_t run = 0; run < length; run += split.zigzag) {
    for (const Range piece : zigzag_pieces(split.zigzag, split.axis.size, index)) {
      append_part(ranges, {run + piece.begin, run + piece.end}, kept);
    }
  }
  return kept;
}

}  // namespace

std::vector<int> Axis::members(int rank) const {
  std::vector<int> ranks(size);
  for (int i = 0; i < size; ++i) ranks[i] = rank + (i - coordinate(rank)) * stride;
  return ranks;
}

Shape Shard::local_shape() const {
  Shape shape;
  for (const auto& along : ranges) shape.push_back(length_of(along));
  return shape;
}

std::vector<Box> Shard::boxes() const {
  std::vector<Box> boxes(1);
  for (const auto& along : ranges) {
    std::vector<Box> longer;
    for (const Box& box : boxes) {
      int64_t offset = 0;
      for (const Range& range : along) {
        if (range.size() == 0) continue;
        Box& next = longer.emplace_back(box);
        next.origin.push_back(range.begin);
        next.local_origin.push_back(offset);
        next.shape.push_back(range.size());
        offset += range.size();
      }
    }
    boxes = std::move(longer);
  }
  return boxes;
}

Shard whole_shard(const Shape& whole) {
  Shard shard{.whole = whole};
  for (const int64_t length : whole) shard.ranges.push_back({{0, length}});
  return shard;
}

Shard narrowed(Shard shard, const Split& split, int index) {
  if (split.dim < 0 || split.dim >= std::ssize(shard.whole)) {
    fail("cannot split dimension {} of a tensor of shape {}: name a dimension that it has",
         split.dim, shard.whole);
  }
  auto& ranges = shard.ranges[split.dim];
  const int64_t length = length_of(ranges);
  if (split.axis.size < 1 || split.blocks < 1 || split.unit < 1 ||
      length % (split.blocks * split.unit) != 0) {
    fail(
        "cannot split {} indices over {} ranks as {} blocks in units of {}: all must be positive, "
        "and blocks times unit must divide the length",
        length, split.axis.size, split.blocks, split.unit);
  }
  if (split.zigzag > 0) {
    ranges = zigzag_of(ranges, split, index);
    return shard;
  }
  const int64_t block = length / split.blocks;
  const Range part = split.halves ? halved_share(block, split.axis.size, index, split.unit)
                                  : share(block, split.axis.size, index, split.unit);
  std::vector<Range> kept;
  for (int64_t b = 0; b < split.blocks; ++b) {
    append_part(ranges, {b * block + part.begin, b * block + part.end}, kept);
  }
  ranges = std::move(kept);
  return shard;
}

Shard Placement::shard(const Shape& whole, int rank) const {
  Shard shard = whole_shard(whole);
  for (const Split& split : splits) {
    shard = narrowed(std::move(shard), split, split.axis.coordinate(rank));
  }
  for (const Axis& axis : partial) shard.term = shard.term * axis.size + axis.coordinate(rank);
  return shard;
}

}  // namespace rankwise
