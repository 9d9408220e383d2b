#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace rankwise {

inline constexpr int64_t kMaxJsonBytes = 100'000'000;
inline constexpr int kMaxJsonDepth = 64;

/// Parses untrusted text, which errors call `what`. Takes Python's NaN and Infinity as null.
nlohmann::json parse_json(std::string_view text, const std::string& what);

nlohmann::json read_json(const std::filesystem::path& path);

}  // namespace rankwise
