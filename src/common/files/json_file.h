#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace rankwise {

inline constexpr int64_t kMaxJsonBytes = 100'000'000;
inline constexpr int kMaxJsonDepth = 64;

/// Parses untrusted text, which errors call `what`. Takes Python's NaN and Infinity as null.
nlohmann::json parse_json(std::string_view text, const std::string& what);

nlohmann::json read_json(const std::filesystem::path& path);

/// `object[key]`. Throws, calling the object `what`, unless it is there and has that type.
const nlohmann::json& member(const nlohmann::json& object, const std::string& key,
                             nlohmann::json::value_t type, const std::string& what);

/// An array of sizes or offsets, none of them negative.
std::vector<int64_t> counts_of(const nlohmann::json& array, const std::string& what);

}  // namespace rankwise
