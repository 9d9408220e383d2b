#include "common/files/text_file.h"

#include <cerrno>
#include <cstdio>
#include <memory>
#include <vector>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/mapped_file.h"

namespace rankwise {

std::string read_text(const std::filesystem::path& path, int64_t max_bytes) {
  const std::string name = printable(path.string());
  const auto require_within_limit = [&](uintmax_t size) {
    if (size <= static_cast<uintmax_t>(max_bytes)) return;
    fail("{} is larger than {}, the limit for a file of its kind", name, human_bytes(max_bytes));
  };
  const auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "rbe"), close);
  if (!file) fail_to_read(path, errno);

  std::string text;
  std::error_code is_a_stream;
  if (const uintmax_t size = std::filesystem::file_size(path, is_a_stream); !is_a_stream) {
    require_within_limit(size);
    text.reserve(size);
  }
  std::vector<char> buffer(1 << 16);
  while (const size_t count = std::fread(buffer.data(), 1, buffer.size(), file.get())) {
    text.append(buffer.data(), count);
    require_within_limit(text.size());
  }
  if (std::ferror(file.get()) != 0) fail_to_read(path, errno);

  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  return text;
}

}  // namespace rankwise
