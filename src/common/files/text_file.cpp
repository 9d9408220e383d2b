#include "common/files/text_file.h"

#include <cerrno>
#include <cstdio>
#include <memory>
#include <vector>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/mapped_file.h"

namespace rankwise {

bool is_wide_text(std::string_view bytes) {
  using namespace std::string_view_literals;
  return bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff") ||
         bytes.starts_with("\0\0\xfe\xff"sv);
}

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

  if (is_wide_text(text)) fail("{} is encoded as UTF-16 or UTF-32: save it as UTF-8", name);
  if (text.substr(0, 2).find('\0') != std::string::npos) {
    fail("{} is binary data or UTF-16, where text is needed: save it as UTF-8", name);
  }
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  return text;
}

}  // namespace rankwise
