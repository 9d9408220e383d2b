#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace rankwise {

/// A UTF-8 file's text, without its byte order mark. Line ends stay as they are.
std::string read_text(const std::filesystem::path& path, int64_t max_bytes = int64_t{16} << 30);

/// Whether `bytes` start with the byte order mark of UTF-16 or UTF-32.
bool is_wide_text(std::string_view bytes);

}  // namespace rankwise
