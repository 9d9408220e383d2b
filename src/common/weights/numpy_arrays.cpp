#include "common/weights/numpy_arrays.h"

#include <algorithm>
#include <array>

#include "common/base/fail.h"
#include "common/files/limits.h"
#include "common/numeric/element.h"

namespace rankwise {
namespace {

using pickle::Value;

struct TypeCode {
  std::string_view code;
  DType dtype;
};

constexpr std::array<TypeCode, 14> kTypes = {{
    {"f8", DType::Float64},
    {"f4", DType::Float32},
    {"f2", DType::Float16},
    {"i8", DType::Int64},
    {"i4", DType::Int32},
    {"i2", DType::Int16},
    {"i1", DType::Int8},
    {"u8", DType::UInt64},
    {"u4", DType::UInt32},
    {"u2", DType::UInt16},
    {"u1", DType::UInt8},
    {"b1", DType::Bool},
    {"c16", DType::Float64},
    {"c8", DType::Float32},
}};

/// `numpy.dtype(code, ...)`, whose state is (version, byte order, ...).
const TypeCode* type_of(const Value& dtype) {
  if (!dtype.is_call_of("numpy.dtype") || dtype.arguments().empty() || dtype.state == nullptr ||
      dtype.state->items.size() < 2 || dtype.state->items[1]->text == ">") {
    return nullptr;
  }
  const auto found = std::ranges::find(kTypes, dtype.arguments()[0]->text, &TypeCode::code);
  return found == kTypes.end() ? nullptr : &*found;
}

struct Fields {
  const Value* data = nullptr;
  const Value* dtype = nullptr;
  /// Null for a scalar.
  const Value* shape = nullptr;
  bool column_major = false;
};

std::optional<Fields> fields_of(const Value& value) {
  const std::string callable = value.class_name();
  const auto arguments = value.arguments();
  if (!callable.starts_with("numpy.")) return std::nullopt;
  if (callable.ends_with(".multiarray.scalar") && arguments.size() == 2) {
    return Fields{arguments[1], arguments[0]};
  }
  if (callable.ends_with(".numeric._frombuffer") && arguments.size() == 4) {
    return Fields{arguments[0], arguments[1], arguments[2], arguments[3]->text == "F"};
  }
  if (callable.ends_with(".multiarray._reconstruct") && value.state != nullptr &&
      value.state->items.size() == 5) {
    const auto& state = value.state->items;
    return Fields{state[4], state[2], state[1], state[3]->integer != 0};
  }
  return std::nullopt;
}

TensorView values_of(const NumpyArray& array) {
  const Bytes bytes = array.data.read();
  Shape stored = array.shape;
  if (array.column_major) std::ranges::reverse(stored);
  if (array.complex) stored.push_back(2);
  TensorView view = TensorView::contiguous(bytes.data.data(), array.dtype, stored, bytes.owner);
  if (array.column_major) {
    std::reverse(view.shape.begin(), view.shape.begin() + std::ssize(array.shape));
    std::reverse(view.strides.begin(), view.strides.begin() + std::ssize(array.shape));
  }
  return view;
}

}  // namespace

std::optional<NumpyArray> NumpyArray::of(const Value& value, const Bytes& file,
                                         const std::string& what) {
  const auto fields = fields_of(value);
  if (!fields) return std::nullopt;
  const TypeCode* type = type_of(*fields->dtype);
  const auto data = PickledBytes::of(*fields->data, file);
  if (type == nullptr || !data) return std::nullopt;
  const bool is_scalar = fields->shape == nullptr;
  const bool complex = type->code.starts_with('c');
  const Shape shape = is_scalar ? Shape() : pickle::integers_of(fields->shape, what);
  require_sane_shape(shape, what);
  const int64_t needed = element_count(shape) * size_of(type->dtype) * (complex ? 2 : 1);
  if (data->size() != needed) {
    fail("{} has {} bytes, but shape {} in {} needs {}: the file is damaged", what, data->size(),
         shape, type->code, needed);
  }
  return NumpyArray{*data, type->dtype, shape, complex, fields->column_major, is_scalar};
}

Stored NumpyArray::entry() const {
  if (!is_scalar || complex) {
    return LazyTensor([array = *this] { return ShardedTensor::of(values_of(array)); });
  }
  const TensorView number = values_of(*this);
  const long double value = element_value(number.data, dtype);
  return Plain{is_floating(dtype) ? fmt::format("{}", static_cast<double>(value))
                                  : fmt::format("{:.0f}", value),
               number};
}

}  // namespace rankwise
