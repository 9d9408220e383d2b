#include "common/files/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <system_error>
#include <utility>

#include "common/base/fail.h"
#include "common/base/text.h"

namespace rankwise {
namespace {

[[noreturn]] void fail_to_write(const std::filesystem::path& path, int error) {
  const bool full = error == ENOSPC || error == EDQUOT || error == EFBIG;
  fail("cannot write {}: {}{}", printable(path.string()), std::generic_category().message(error),
       full ? ". Make room there, or write to another disk" : "");
}

}  // namespace

OutputFile::OutputFile(std::filesystem::path path)
    : path_(std::move(path)), partial_(path_.string() + ".partial") {
  descriptor_ = open(partial_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  require(descriptor_ >= 0);
}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!partial_.empty()) unlink(partial_.c_str());
}

void OutputFile::require(bool succeeded) const {
  if (!succeeded) fail_to_write(path_, errno);
}

void OutputFile::write_at(int64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    require(written >= 0);
    bytes.remove_prefix(written);
    offset += written;
  }
}

void OutputFile::commit(Durability durability) {
  if (durability == Durability::Synced) require(fsync(descriptor_) == 0);
  require(close(std::exchange(descriptor_, -1)) == 0);
  require(std::rename(partial_.c_str(), path_.c_str()) == 0);
  partial_.clear();
  if (durability == Durability::Synced) sync_folder(std::filesystem::absolute(path_).parent_path());
}

void write_file(const std::filesystem::path& path, std::string_view bytes, Durability durability) {
  std::error_code ignored;
  // A device or a pipe, such as /dev/stdout, is written to and not replaced.
  if (std::filesystem::is_other(path, ignored)) {
    if (!(std::ofstream(path, std::ios::binary) << bytes << std::flush)) fail_to_write(path, errno);
    return;
  }
  OutputFile file(path);
  file.write_at(0, bytes);
  file.commit(durability);
}

void sync_folder(const std::filesystem::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) fail_to_write(folder, errno);
  // Some network file systems cannot sync a folder, and say EINVAL.
  const int error = fsync(descriptor) == 0 || errno == EINVAL ? 0 : errno;
  close(descriptor);
  if (error != 0) fail_to_write(folder, error);
}

}  // namespace rankwise
