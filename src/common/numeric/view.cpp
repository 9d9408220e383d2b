#include "common/numeric/view.h"

#include <array>

namespace rankwise {
namespace {

struct Traits {
  std::string_view name;
  size_t size;
  double unit_roundoff = 0;
  double least_positive = 1;
};

const Traits& traits(DType dtype) {
  static constexpr std::array<Traits, 18> kTraits = {{
      {"fp64", 8, 0x1p-53, 0x1p-1074},
      {"fp32", 4, 0x1p-24, 0x1p-149},
      {"bf16", 2, 0x1p-8, 0x1p-133},
      {"fp16", 2, 0x1p-11, 0x1p-24},
      {"fp8_e4m3", 1, 0x1p-4, 0x1p-9},
      {"fp8_e5m2", 1, 0x1p-3, 0x1p-16},
      {"fp8_e4m3fnuz", 1, 0x1p-4, 0x1p-10},
      {"fp8_e5m2fnuz", 1, 0x1p-3, 0x1p-17},
      {"fp8_e8m0", 1, 0x1p-1, 0x1p-127},
      {"int64", 8},
      {"int32", 4},
      {"int16", 2},
      {"int8", 1},
      {"uint64", 8},
      {"uint32", 4},
      {"uint16", 2},
      {"uint8", 1},
      {"bool", 1},
  }};
  return kTraits[static_cast<size_t>(dtype)];
}

}  // namespace

size_t size_of(DType dtype) { return traits(dtype).size; }
bool is_floating(DType dtype) { return traits(dtype).unit_roundoff > 0; }
std::string_view name_of(DType dtype) { return traits(dtype).name; }
double unit_roundoff(DType dtype) { return traits(dtype).unit_roundoff; }
double least_positive(DType dtype) { return traits(dtype).least_positive; }

TensorView TensorView::contiguous(const void* data, DType dtype, Shape shape,
                                  std::shared_ptr<const void> owner) {
  Shape strides(shape.size(), 1);
  for (size_t d = shape.size(); d > 1; --d) strides[d - 2] = strides[d - 1] * shape[d - 1];
  return {static_cast<const std::byte*>(data), dtype, std::move(shape), std::move(strides),
          std::move(owner)};
}

bool TensorView::is_contiguous() const {
  int64_t expected = 1;
  for (size_t d = shape.size(); d-- > 0;) {
    if (shape[d] != 1 && strides[d] != expected) return numel() == 0;
    expected *= shape[d];
  }
  return true;
}

TensorView TensorView::box(const Shape& origin, const Shape& extent) const {
  TensorView part = *this;
  for (size_t d = 0; d < origin.size(); ++d) part.data += origin[d] * strides[d] * size_of(dtype);
  part.shape = extent;
  return part;
}

}  // namespace rankwise
