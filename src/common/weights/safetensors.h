#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/files/mapped_file.h"
#include "common/files/output_file.h"
#include "common/numeric/view.h"

namespace rankwise {

struct Safetensors {
  /// Views of the file, which they keep mapped. A complex tensor has a last dimension of 2.
  std::map<std::string, TensorView> tensors;
  std::map<std::string, std::string> metadata;
  /// Tensors of a dtype that has no `DType`, and the file's name for that dtype.
  std::map<std::string, std::string> unsupported;
  /// The bytes of those whose rows are whole bytes.
  std::map<std::string, TensorView> packed;
};

Safetensors read_safetensors(const std::filesystem::path& path);
Safetensors parse_safetensors(const Bytes& file);
bool looks_like_safetensors(std::string_view bytes);

/// "F32", "BF16"
std::string_view safetensors_name(DType dtype);
std::optional<DType> safetensors_dtype(std::string_view name);

struct TensorEntry {
  std::string name;
  DType dtype = DType::Float32;
  Shape shape;
};

/// Writes a file tensor by tensor. It appears under its name only once it is finished.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::filesystem::path& path, std::vector<TensorEntry> entries,
                    const std::map<std::string, std::string>& metadata = {});

  /// Takes the entries in any order, and views of any strides.
  void write(const std::string& name, const TensorView& values);
  /// Throws if an entry was not written.
  void finish(Durability durability = Durability::Synced);

 private:
  struct Slot {
    TensorEntry entry;
    int64_t offset = 0;
    bool written = false;
  };
  OutputFile file_;
  std::map<std::string, Slot> slots_;
  int64_t data_start_ = 0;
};

}  // namespace rankwise
