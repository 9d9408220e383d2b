#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

namespace rankwise {

/// Whether a finished file must outlast a power cut, or only the process.
enum class Durability { Synced, Cached };

/// A file that is written as NAME.partial, and either takes its name whole or is removed.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  const std::filesystem::path& path() const { return path_; }
  void write_at(int64_t offset, std::string_view bytes);
  void commit(Durability durability);

 private:
  void require(bool succeeded) const;

  std::filesystem::path path_;
  std::filesystem::path partial_;
  int descriptor_ = -1;
};

/// Replaces `path` with `bytes`, all at once.
void write_file(const std::filesystem::path& path, std::string_view bytes,
                Durability durability = Durability::Synced);

/// Makes the names in `folder` outlast a power cut.
void sync_folder(const std::filesystem::path& folder);

}  // namespace rankwise
