#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "common/files/mapped_file.h"

namespace rankwise {

/// The little-endian bytes of `values`.
template <typename T>
std::string packed(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

inline std::string safetensors_bytes(const std::string& header, const std::string& data = "") {
  return packed<uint64_t>({header.size()}) + header + data;
}

inline std::string bytes_of(const std::filesystem::path& path) {
  return std::string(map_file(path).data);
}

}  // namespace rankwise
