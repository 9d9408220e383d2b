#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "common/weights/contents.h"
#include "common/weights/pickle.h"

// What the values in a pickle of torch's stand for.
namespace rankwise {

inline constexpr int kMaxNesting = 64;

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

/// What the persistent id of a storage says.
struct StorageId {
  std::string_view key;
  std::optional<TorchType> type;
  int64_t elements = 0;
};

/// Nothing, if `persistent` refers to something other than a storage.
std::optional<StorageId> storage_id(const pickle::Value& persistent);

/// The bytes of the storage with a key, which hold `what`.
using FindStorage = std::function<Bytes(std::string_view key, const std::string& what)>;

/// Names all that is within `value`, which is called `root` and was read from `file`.
Contents flatten(const pickle::Value& value, const std::string& root, const Bytes& file,
                 const FindStorage& find_storage);

}  // namespace rankwise
