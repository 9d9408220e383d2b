#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "common/sharding/sharded_tensor.h"

namespace rankwise {

/// A tensor that is located and checked only when it is asked for.
using LazyTensor = std::function<ShardedTensor()>;

/// A value that is not a tensor, such as a learning rate or a name.
struct Plain {
  /// As Python would print it.
  std::string text;
  /// For a number or a bool: the value, as a tensor of no dimensions.
  std::optional<TensorView> number;
};

/// Something that cannot be read without running code, or has no `DType`.
struct Opaque {
  /// "an object of type argparse.Namespace"
  std::string what;
};

using Stored = std::variant<LazyTensor, Plain, Opaque>;

inline Stored tensor_entry(TensorView whole) {
  return LazyTensor([whole = std::move(whole)] { return ShardedTensor::of(whole); });
}

inline Stored packed_entry(const std::string& dtype) {
  return Opaque{"a tensor of the packed dtype " + dtype};
}

/// What a checkpoint of any format holds. Nested keys are joined with dots.
struct Contents {
  std::map<std::string, Stored> entries;
  /// What was passed over or assumed in reading it.
  std::vector<std::string> notes;
  /// Files beside those that were read, which may hold state too.
  std::vector<std::string> unread;
  /// The format cannot store one tensor under two names, so its writers leave one out.
  bool drops_ties = false;
};

}  // namespace rankwise
