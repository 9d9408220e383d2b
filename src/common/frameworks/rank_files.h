#pragma once

#include <filesystem>
#include <optional>

#include "common/weights/contents.h"

namespace rankwise {

/// Joins the DTensors that each rank saved by itself, in files whose names differ by the rank, such
/// as rank0.pt and rank1.pt. Nothing for a folder without such files.
std::optional<Contents> read_rank_files(const std::filesystem::path& folder);

}  // namespace rankwise
