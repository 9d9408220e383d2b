#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "common/base/shape.h"

namespace rankwise {

enum class DType {
  Float64,
  Float32,
  BFloat16,
  Float16,
  Float8E4M3,
  Float8E5M2,
  Float8E4M3Fnuz,
  Float8E5M2Fnuz,
  Float8E8M0,
  Int64,
  Int32,
  Int16,
  Int8,
  UInt64,
  UInt32,
  UInt16,
  UInt8,
  Bool,
};

size_t size_of(DType dtype);
bool is_floating(DType dtype);
/// "fp32", "bf16", "int64"
std::string_view name_of(DType dtype);
/// Half the gap between 1 and the next value; 0 for integers.
double unit_roundoff(DType dtype);
/// The least value above 0; 1 for integers.
double least_positive(DType dtype);

/// A strided, read-only look at a tensor's values, which need not be aligned.
struct TensorView {
  const std::byte* data = nullptr;
  DType dtype = DType::Float32;
  Shape shape;
  /// In elements.
  Shape strides;
  /// Keeps `data` alive.
  std::shared_ptr<const void> owner;

  static TensorView contiguous(const void* data, DType dtype, Shape shape,
                               std::shared_ptr<const void> owner = nullptr);

  int64_t numel() const { return element_count(shape); }
  bool is_contiguous() const;
  /// The part of shape `extent` that starts at `origin`.
  TensorView box(const Shape& origin, const Shape& extent) const;
};

}  // namespace rankwise
