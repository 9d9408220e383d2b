#include "common/frameworks/flat_buffer.h"

#include <algorithm>
#include <utility>

namespace rankwise {

std::optional<TensorView> flattened(const TensorView& view) {
  if (!view.is_contiguous()) return std::nullopt;
  return TensorView::contiguous(view.data, view.dtype, {view.numel()}, view.owner);
}

void add_from_buffer(ShardedTensor& tensor, const Region& region, std::span<const Segment> buffer,
                     int64_t offset) {
  const int64_t end = offset + element_count(region.shape);
  for (const Segment& segment : buffer) {
    int64_t at = std::max(offset, segment.begin);
    for (Region& box :
         regions_of(region.shape, at - offset, std::min(end, segment.end()) - offset)) {
      const TensorView& all = segment.values;
      const std::byte* first = all.data + (at - segment.begin) * size_of(all.dtype);
      at += element_count(box.shape);
      for (size_t d = 0; d < box.origin.size(); ++d) box.origin[d] += region.origin[d];
      tensor.dtype = all.dtype;
      tensor.pieces.push_back({segment.rank, std::move(box.origin),
                               TensorView::contiguous(first, all.dtype, box.shape, all.owner)});
    }
  }
}

}  // namespace rankwise
