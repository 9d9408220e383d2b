#pragma once

#include <optional>
#include <string_view>

#include "common/weights/contents.h"
#include "common/weights/pickle.h"

// torch's dtypes, and its names for them.
namespace rankwise {

/// How the elements of a torch dtype are read.
struct TorchType {
  DType dtype = DType::Float32;
  /// Then each element is two of `dtype`, which become a last dimension.
  bool complex = false;
  /// The name of a dtype narrower than a byte, whose bytes `dtype` then stands for.
  std::string_view packed;

  int64_t width() const { return static_cast<int64_t>(size_of(dtype)) * (complex ? 2 : 1); }
};

/// For a dtype ("torch.float32") or a class of storage ("torch.FloatStorage").
std::optional<TorchType> torch_type(const pickle::Value& global);

/// For the name of a dtype, such as "float32".
std::optional<TorchType> torch_type_named(std::string_view dtype);
std::string_view torch_name_of(DType dtype);

}  // namespace rankwise
