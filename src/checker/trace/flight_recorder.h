#pragma once

#include <filesystem>
#include <optional>

#include "checker/trace/logs.h"

namespace rankwise::collective_log {

/// The dumps of PyTorch's flight recorder in `folder`, pickled or as JSON, or nothing if it has
/// none. A dump does not hold its rank: that is the last number in its name.
std::optional<Logs> read_flight_recorder(const std::filesystem::path& folder);

}  // namespace rankwise::collective_log
