#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "common/files/mapped_file.h"
#include "common/numeric/view.h"

namespace rankwise {

/// Whether `bytes` start with the mark of UTF-16 or UTF-32, whose zero bytes are not those of ids.
bool is_wide_text(std::string_view bytes);

/// A mapped file of token ids: .npy, llm.c, Megatron's .idx and .bin, or bare unsigned integers.
class TokenFile {
 public:
  /// Whether `path` is meant as tokens rather than text, by its extension or its first bytes.
  static bool holds_tokens(const std::filesystem::path& path);

  /// Whether there is anything at `path`, or it is the NAME of Megatron's two files.
  static bool exists(const std::filesystem::path& path);

  /// `width_in_bytes` is needed for a file without a header, and must agree with any other.
  explicit TokenFile(const std::filesystem::path& path,
                     std::optional<int> width_in_bytes = std::nullopt);

  int64_t size() const { return tokens_.numel(); }
  /// Fills `out` with the ids from position `offset` on.
  void read(int64_t offset, std::span<int64_t> out) const;

 private:
  std::string name_;
  TensorView tokens_;
  bool big_endian_ = false;
};

}  // namespace rankwise
