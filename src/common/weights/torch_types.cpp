#include "common/weights/torch_types.h"

#include <algorithm>
#include <array>

namespace rankwise {
namespace {

struct TypeNames {
  std::string_view dtype;
  std::string_view storage;
  TorchType type;
};

constexpr std::array<TypeNames, 21> kTypes = {{
    {"float64", "DoubleStorage", {DType::Float64}},
    {"float32", "FloatStorage", {DType::Float32}},
    {"bfloat16", "BFloat16Storage", {DType::BFloat16}},
    {"float16", "HalfStorage", {DType::Float16}},
    {"float8_e4m3fn", "", {DType::Float8E4M3}},
    {"float8_e5m2", "", {DType::Float8E5M2}},
    {"float8_e4m3fnuz", "", {DType::Float8E4M3Fnuz}},
    {"float8_e5m2fnuz", "", {DType::Float8E5M2Fnuz}},
    {"float8_e8m0fnu", "", {DType::Float8E8M0}},
    {"int64", "LongStorage", {DType::Int64}},
    {"int32", "IntStorage", {DType::Int32}},
    {"int16", "ShortStorage", {DType::Int16}},
    {"int8", "CharStorage", {DType::Int8}},
    {"uint64", "", {DType::UInt64}},
    {"uint32", "", {DType::UInt32}},
    {"uint16", "", {DType::UInt16}},
    {"uint8", "ByteStorage", {DType::UInt8}},
    {"bool", "BoolStorage", {DType::Bool}},
    {"complex128", "ComplexDoubleStorage", {DType::Float64, true}},
    {"complex64", "ComplexFloatStorage", {DType::Float32, true}},
    {"complex32", "", {DType::Float16, true}},
}};

constexpr std::array<std::string_view, 4> kPackedTypes = {"float4_e2m1fn_x2", "bits4x2", "uint4",
                                                          "int4"};

}  // namespace

std::optional<TorchType> torch_type(const pickle::Value& global) {
  if (global.type != pickle::Type::Global || !global.items[0]->text.starts_with("torch")) return {};
  const std::string_view name = global.items[1]->text;
  if (name == "UntypedStorage") return TorchType{DType::UInt8};
  for (const TypeNames& known : kTypes) {
    if (!name.empty() && (name == known.dtype || name == known.storage)) return known.type;
  }
  const auto packed = std::ranges::find(kPackedTypes, name);
  if (packed != kPackedTypes.end()) return TorchType{.dtype = DType::UInt8, .packed = *packed};
  return std::nullopt;
}

std::optional<TorchType> torch_type_named(std::string_view dtype) {
  const auto found = std::ranges::find(kTypes, dtype, &TypeNames::dtype);
  return found == kTypes.end() ? std::nullopt : std::optional(found->type);
}

std::string_view torch_name_of(DType dtype) {
  return std::ranges::find(kTypes, dtype, [](const TypeNames& names) { return names.type.dtype; })
      ->dtype;
}

}  // namespace rankwise
