#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace rankwise {

/// A file's bytes, without UTF-8's byte order mark. Whoever parses them validates them.
std::string read_text(const std::filesystem::path& path, int64_t max_bytes = int64_t{16} << 30);

}  // namespace rankwise
