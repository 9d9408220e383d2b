#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "common/numeric/view.h"

namespace rankwise::check {

/// A tensor in a store.
struct StoredTensor {
  /// Of its dtype, shape and bytes.
  std::string digest;
  DType dtype = DType::Float32;
  Shape shape;

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(StoredTensor, digest, dtype, shape)
};

/// Tensors in files named by their digests. So replicas, frozen weights and whatever else is equal
/// between ranks, steps or runs are stored once.
class TensorStore {
 public:
  explicit TensorStore(std::filesystem::path folder) : folder_(std::move(folder)) {}

  /// Any number of processes may put at once.
  StoredTensor put(const TensorView& values) const;
  /// Throws if the file is not what was put.
  TensorView get(const StoredTensor& tensor) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace rankwise::check
