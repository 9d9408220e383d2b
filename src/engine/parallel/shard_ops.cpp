#include "engine/parallel/shard_ops.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace rankwise {
namespace {

/// Writes `draw(index in the whole)` for the shard's elements from dimension `dim` on.
template <typename T>
void fill(const Shard& shard, size_t dim, int64_t prefix, T*& out, const auto& draw) {
  if (dim == shard.whole.size()) {
    *out++ = draw(prefix);
    return;
  }
  const int64_t base = prefix * shard.whole[dim];
  for (const Range& range : shard.ranges[dim]) {
    if (dim + 1 == shard.whole.size()) {
      for (int64_t i = 0; i < range.size(); ++i) out[i] = draw(base + range.begin + i);
      out += range.size();
    } else {
      for (int64_t i = range.begin; i < range.end; ++i) fill(shard, dim + 1, base + i, out, draw);
    }
  }
}

template <typename T>
at::Tensor drawn(const Shard& shard, const auto& draw) {
  auto values = at::empty(shard.local_shape(), c10::CppTypeToScalarType<T>::value);
  T* out = values.template data_ptr<T>();
  fill(shard, 0, 0, out, draw);
  return values;
}

}  // namespace

at::Tensor box_of(const at::Tensor& tensor, const Shape& origin, const Shape& extent) {
  int64_t offset = tensor.storage_offset();
  for (size_t d = 0; d < origin.size(); ++d) offset += origin[d] * tensor.strides()[d];
  return tensor.as_strided(extent, tensor.strides(), offset);
}

void copy_shard(const at::Tensor& whole, const Shard& shard, const at::Tensor& local) {
  for (const Box& box : shard.boxes()) {
    box_of(local, box.local_origin, box.shape).copy_(box_of(whole, box.origin, box.shape));
  }
}

at::Tensor random_normal(const Shard& shard, RandomKey key, double std) {
  return drawn<float>(shard,
                      [=](int64_t index) { return static_cast<float>(key.normal(index) * std); });
}

at::Tensor random_mask(const Shard& shard, RandomKey key, double probability) {
  const auto threshold = static_cast<uint64_t>(probability * 0x1p32);
  return drawn<bool>(shard, [=](int64_t index) { return key.bits(index) >> 32 >= threshold; });
}

}  // namespace rankwise
