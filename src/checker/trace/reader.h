#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "checker/trace/logs.h"

namespace rankwise::collective_log {

/// Reads its traces, or else its flight-recorder dumps. Throws only if it holds no log that can be
/// read, or one of a newer version.
Logs read_folder(const std::filesystem::path& folder);

/// When a rank last wrote to a trace in `folder`, or 0 if there is none yet.
int64_t last_activity(const std::filesystem::path& folder);

/// From `Writer::bytes` of ranks that have ended.
Logs read_memory(const std::vector<std::string_view>& logs);

}  // namespace rankwise::collective_log
