#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "common/files/mapped_file.h"
#include "common/numeric/view.h"
#include "rankwise/placement.h"

namespace rankwise {

inline constexpr std::string_view kManifestName = "checkpoint.json";

/// What checkpoint.json says.
struct Manifest {
  /// One rank's part of a tensor, which its file calls `key`.
  struct Part {
    int rank = 0;
    std::string key;
    Shard shard;
    std::string checksum;
  };
  struct Tensor {
    DType dtype = DType::Float32;
    std::vector<Part> parts;
  };

  nlohmann::json state;
  /// By rank: the checksum of its file's header.
  std::map<int, std::string> headers;
  std::map<std::string, Tensor> tensors;

  /// Takes in the files and parts of other ranks.
  void merge(const Manifest& other);

  /// With a checksum of all that it says.
  std::string text() const;
  /// Checks version and checksum. Errors call the manifest `what`.
  static Manifest from_json(nlohmann::json json, const std::string& what);
};

/// "rank-00003.safetensors"
std::string rank_file_name(int rank);

/// XXH3's 64 bits, in hexadecimal.
std::string checksum_of(std::string_view bytes);
/// Of a contiguous tensor.
std::string checksum_of(const TensorView& tensor);
std::string header_checksum_of(const Bytes& safetensors);

}  // namespace rankwise
