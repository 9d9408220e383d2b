#include "common/numeric/walk.h"

#include <algorithm>
#include <cstring>

namespace rankwise {
namespace {

template <int kWidth>
void gather(const std::byte* from, int64_t stride, int64_t count, std::byte* out) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(out + i * kWidth, from + i * stride, kWidth);
}

void copy_run(const std::byte* from, int64_t stride, int64_t width, int64_t count, std::byte* out) {
  if (stride == width) {
    std::memcpy(out, from, count * width);
    return;
  }
  const auto strided = width == 8   ? gather<8>
                       : width == 4 ? gather<4>
                       : width == 2 ? gather<2>
                                    : gather<1>;
  strided(from, stride, count, out);
}

}  // namespace

Walk::Walk(const TensorView& view)
    : data_(view.data), width_(static_cast<int64_t>(size_of(view.dtype))), row_{1, width_} {
  for (size_t d = view.shape.size(); d-- > 0;) {
    if (view.shape[d] <= 1) continue;
    const Dimension next{view.shape[d], view.strides[d] * width_};
    Dimension& last = outer_.empty() ? row_ : outer_.back();
    if (last.length == 1) {
      last = next;
    } else if (next.stride == last.length * last.stride) {
      last.length *= next.length;
    } else {
      outer_.push_back(next);
    }
  }
}

const std::byte* Walk::address(int64_t position) const {
  if (outer_.empty()) return data_ + position * row_.stride;
  int64_t offset = position % row_.length * row_.stride;
  position /= row_.length;
  for (const Dimension& dimension : outer_) {
    offset += position % dimension.length * dimension.stride;
    position /= dimension.length;
  }
  return data_ + offset;
}

void Walk::copy(int64_t first, int64_t count, std::byte* out) const {
  for (int64_t done = 0; done < count;) {
    const int64_t run = std::min(count - done, row_.length - (first + done) % row_.length);
    copy_run(address(first + done), row_.stride, width_, run, out + done * width_);
    done += run;
  }
}

const std::byte* Walk::adjacent(int64_t first, int64_t count, BlockBuffer& buffer) const {
  const bool in_one_row = outer_.empty() || first % row_.length + count <= row_.length;
  if (in_one_row && row_.stride == width_) return address(first);
  copy(first, count, buffer.data());
  return buffer.data();
}

Shape unravel(int64_t position, const Shape& shape) {
  Shape index(shape.size());
  for (size_t d = shape.size(); d-- > 0;) {
    index[d] = position % shape[d];
    position /= shape[d];
  }
  return index;
}

}  // namespace rankwise
