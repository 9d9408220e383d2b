#include "common/files/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "common/base/fail.h"
#include "common/base/text.h"

namespace rankwise {
namespace {

bool is_web_page(std::string_view data) {
  std::string start = lower_case(data.substr(0, 256));
  if (start.starts_with(kByteOrderMark)) start.erase(0, kByteOrderMark.size());
  start.erase(0, start.find_first_not_of(" \t\r\n"));
  return std::ranges::any_of(std::array{"<!doctype", "<html", "<head", "<body", "<?xml"},
                             [&](const char* tag) { return start.starts_with(tag); });
}

}  // namespace

Bytes Bytes::slice(uint64_t offset, uint64_t length, std::string_view what) const {
  if (offset > data.size() || length > data.size() - offset) {
    fail(
        "{} is truncated or damaged: {} needs {} bytes from byte {}, but there are only {} in "
        "all. Copy or download it again",
        name, what, length, offset, data.size());
  }
  return {data.substr(offset, length), owner, name};
}

void fail_to_read(const std::filesystem::path& path, int error) {
  const std::string name = printable(path.string());
  if (error == EISDIR) fail("{} is a folder, where a file is needed", name);
  if (error != ENOENT) fail("cannot read {}: {}", name, std::generic_category().message(error));
  std::error_code ignored;
  if (std::filesystem::is_symlink(path, ignored)) {
    fail("{} is a link to a file that does not exist", name);
  }
  fail("{} does not exist", name);
}

Bytes map_file(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) fail_to_read(path, errno);
  const std::shared_ptr<void> closer(nullptr, [descriptor](void*) { close(descriptor); });
  struct stat status{};
  if (fstat(descriptor, &status) != 0) fail_to_read(path, errno);
  if (S_ISDIR(status.st_mode)) fail_to_read(path, EISDIR);
  const std::string name = printable(path.string());
  if (!S_ISREG(status.st_mode)) fail("{} is a pipe or a device: save its data to a file", name);
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return {.name = name};
  void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (start == MAP_FAILED) fail_to_read(path, errno);
  return {{static_cast<const char*>(start), size},
          std::shared_ptr<void>(start, [size](void* mapped) { munmap(mapped, size); }),
          name};
}

void refuse_failed_download(const Bytes& file) {
  if (file.data.empty()) fail("{} is empty: copy or download it again", file.name);
  if (file.data.substr(0, 64).find("version https://git-lfs") != std::string_view::npos) {
    fail("{} is a Git LFS pointer, not the file that it stands for: run `git lfs pull`", file.name);
  }
  if (is_web_page(file.data)) {
    fail("{} is an HTML page, probably the error page of a failed download: download it again",
         file.name);
  }
}

std::filesystem::path file_within(const std::filesystem::path& folder, std::string_view name,
                                  const std::string& listing) {
  const auto relative = std::filesystem::path(name).lexically_normal();
  if (name.empty() || name.find('\0') != std::string_view::npos || relative.is_absolute() ||
      *relative.begin() == "..") {
    fail("{} names \"{}\", which is not a file within its folder", listing, printable(name));
  }
  std::error_code error;
  if (!std::filesystem::exists(folder / relative, error)) {
    fail("{} is missing, though {} names it: copy or download it again",
         printable((folder / relative).string()), listing);
  }
  return folder / relative;
}

std::vector<std::string> names_in(const std::filesystem::path& folder) {
  std::error_code error;
  const std::filesystem::directory_iterator entries(folder, error);
  if (error) fail_to_read(folder, error.value());
  std::vector<std::string> names;
  for (const auto& entry : entries) names.push_back(entry.path().filename().string());
  std::ranges::sort(names);
  return names;
}

}  // namespace rankwise
