#pragma once

#include <fmt/format.h>

#include <array>
#include <cstdint>
#include <filesystem>
#include <string_view>

// What the writer and the reader of a recording call things.
namespace rankwise::recording {

inline constexpr std::string_view kFormat = "rankwise-recording";
inline constexpr std::string_view kManifest = "manifest.jsonl";
inline constexpr int kMostRanks = 1 << 16;

// In the order of the enumerators.
inline constexpr std::array<std::string_view, 10> kRoles{
    "weight",    "input",     "activation", "named", "loss",
    "unclipped", "grad_norm", "gradient",   "state", "buffer"};
inline constexpr std::array<std::string_view, 4> kEndings{"died", "failed", "finished", "limit"};

inline std::filesystem::path rank_folder(const std::filesystem::path& folder, int rank) {
  return folder / fmt::format("rank-{}", rank);
}

inline std::string tensor_file(int64_t number) { return fmt::format("{:06}.safetensors", number); }

}  // namespace rankwise::recording
