#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "common/weights/contents.h"
#include "common/weights/pickle.h"
#include "common/weights/torch_types.h"

// What the values in a pickle of torch's stand for.
namespace rankwise {

inline constexpr int kMaxNesting = 64;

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
