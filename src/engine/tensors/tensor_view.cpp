#include "engine/tensors/tensor_view.h"

#include <ATen/ATen.h>

#include <array>
#include <cstring>
#include <utility>

#include "common/base/fail.h"

namespace rankwise {
namespace {

constexpr std::array<std::pair<DType, at::ScalarType>, 18> kTypes = {{
    {DType::Float64, at::kDouble},
    {DType::Float32, at::kFloat},
    {DType::BFloat16, at::kBFloat16},
    {DType::Float16, at::kHalf},
    {DType::Float8E4M3, at::kFloat8_e4m3fn},
    {DType::Float8E5M2, at::kFloat8_e5m2},
    {DType::Float8E4M3Fnuz, at::kFloat8_e4m3fnuz},
    {DType::Float8E5M2Fnuz, at::kFloat8_e5m2fnuz},
    {DType::Float8E8M0, at::kFloat8_e8m0fnu},
    {DType::Int64, at::kLong},
    {DType::Int32, at::kInt},
    {DType::Int16, at::kShort},
    {DType::Int8, at::kChar},
    {DType::UInt64, at::kUInt64},
    {DType::UInt32, at::kUInt32},
    {DType::UInt16, at::kUInt16},
    {DType::UInt8, at::kByte},
    {DType::Bool, at::kBool},
}};

}  // namespace

DType dtype_of(at::ScalarType type) {
  for (const auto& [ours, theirs] : kTypes) {
    if (theirs == type) return ours;
  }
  fail("tensors of type {} are not supported: convert to a real float, integer or bool type",
       c10::toString(type));
}

at::ScalarType scalar_type_of(DType dtype) {
  for (const auto& [ours, theirs] : kTypes) {
    if (ours == dtype) return theirs;
  }
  fail("torch has no type for {}", name_of(dtype));
}

TensorView view_of(const at::Tensor& tensor) {
  auto owner = std::make_shared<at::Tensor>(tensor.detach().resolve_neg().cpu());
  return {static_cast<const std::byte*>(owner->const_data_ptr()), dtype_of(owner->scalar_type()),
          owner->sizes().vec(), owner->strides().vec(), owner};
}

at::Tensor tensor_of(const TensorView& view) {
  const auto options = at::dtype(scalar_type_of(view.dtype));
  if (view.numel() == 0) return at::empty(view.shape, options);
  auto* data = const_cast<std::byte*>(view.data);
  const auto keep_alive = [owner = view.owner](void*) {};
  const auto width = static_cast<int64_t>(size_of(view.dtype));
  if (reinterpret_cast<uintptr_t>(data) % width == 0) {
    return at::from_blob(data, view.shape, view.strides, keep_alive, options);
  }
  Shape shape = view.shape;
  Shape strides = view.strides;
  for (int64_t& stride : strides) stride *= width;
  shape.push_back(width);
  strides.push_back(1);
  const auto bytes = at::from_blob(data, shape, strides, at::kByte);
  return bytes.clone(at::MemoryFormat::Contiguous).view(options.dtype().toScalarType()).squeeze(-1);
}

}  // namespace rankwise
