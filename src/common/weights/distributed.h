#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "common/files/mapped_file.h"
#include "common/weights/contents.h"

// The checkpoints of torch.distributed.checkpoint.
namespace rankwise {

/// Nothing for a folder that is not one.
std::optional<Contents> read_distributed(const std::filesystem::path& folder);

/// The file that the metadata calls by a name.
using OpenDataFile = std::function<Bytes(std::string_view name)>;

/// Reads a checkpoint's `.metadata`, or those of all ranks if each saved by itself.
Contents parse_distributed(const std::vector<Bytes>& metadata, const OpenDataFile& open);

}  // namespace rankwise
