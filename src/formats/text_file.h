#pragma once

#include <filesystem>
#include <string>

namespace rankwise {

/// A UTF-8 file's text, without its byte order mark. Line ends stay as they are.
std::string read_text(const std::filesystem::path& path);

}  // namespace rankwise
