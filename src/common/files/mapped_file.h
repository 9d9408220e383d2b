#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/numeric/element.h"

namespace rankwise {

inline constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

/// Read-only bytes, with what keeps them alive and what errors call them.
struct Bytes {
  std::string_view data;
  std::shared_ptr<const void> owner;
  /// Printable.
  std::string name;

  int64_t size() const { return std::ssize(data); }
  /// The `length` bytes from `offset` on, which hold `what`. Throws if they are not all there.
  Bytes slice(uint64_t offset, uint64_t length, std::string_view what) const;

  /// The little-endian number at `offset`, which is part of `what`.
  template <typename T>
  T number(uint64_t offset, std::string_view what) const {
    return load<T>(slice(offset, sizeof(T), what).data.data());
  }
};

/// Maps a regular file. Holds no descriptor.
Bytes map_file(const std::filesystem::path& path);

/// Throws the message for an `errno` of reading `path`.
[[noreturn]] void fail_to_read(const std::filesystem::path& path, int error);

/// Throws if `file` is what a failed download leaves: empty, a Git LFS pointer or a web page.
void refuse_failed_download(const Bytes& file);

/// The file that `listing` calls `name`. Throws if it is missing, or would lie outside `folder`.
std::filesystem::path file_within(const std::filesystem::path& folder, std::string_view name,
                                  const std::string& listing);

/// Sorted.
std::vector<std::string> names_in(const std::filesystem::path& folder);

}  // namespace rankwise
