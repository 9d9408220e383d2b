#pragma once

#include <filesystem>
#include <string>

namespace rankwise::check {

/// The folder of one check, which holds its runs and their tensors.
class Workspace {
 public:
  /// A temporary one, unless `keep` names a folder, which must be new or empty.
  explicit Workspace(const std::filesystem::path& keep);
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  std::filesystem::path folder_of(const std::string& run) const { return folder_ / run; }
  /// Never kept: for the programs' own temporary files, and for their environments.
  const std::filesystem::path& temporary() const { return temporary_; }

 private:
  std::filesystem::path folder_;
  std::filesystem::path temporary_;
};

}  // namespace rankwise::check
