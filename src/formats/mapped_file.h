#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace rankwise {

/// Read-only bytes, with what keeps them alive and what errors call them.
struct Bytes {
  std::string_view data;
  std::shared_ptr<const void> owner;
  std::string name;

  int64_t size() const { return std::ssize(data); }
  /// The `length` bytes from `offset` on, which hold `what`. Throws if they are not all there.
  Bytes slice(uint64_t offset, uint64_t length, std::string_view what) const;
};

/// Maps a regular file. Holds no descriptor.
Bytes map_file(const std::filesystem::path& path);

/// Throws if `file` is what a failed download leaves: empty, a Git LFS pointer or a web page.
void refuse_failed_download(const Bytes& file);

}  // namespace rankwise
