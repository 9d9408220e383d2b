#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "checker/trace/format.h"

namespace rankwise::collective_log {

/// What became of a rank. `Unknown` if its log is missing or lacks its end.
enum class RankState { Unknown, Running, Finished, Raised, Terminated, Died };

struct RankLog {
  RankState state = RankState::Unknown;
  /// Whether calls between its first and its last have been overwritten.
  bool has_gap = false;
  /// When a call first failed, or 0.
  int64_t failed = 0;
  /// In the order made. Their ids index the tables of `Logs`.
  std::vector<Entry> entries;
};

/// The logs of one job. Equal groups, arguments and frames have one id on all ranks.
struct Logs {
  /// By rank, including those without a log.
  std::vector<RankLog> ranks;
  std::vector<GroupInfo> groups;
  std::vector<Arguments> arguments;
  std::vector<std::string> frames;
  /// What is missing or was left out, as sentences.
  std::vector<std::string> notes;
};

/// Throws only if the folder holds no log that can be read, or one of a newer version.
Logs read_folder(const std::filesystem::path& folder);

/// From `Writer::bytes` of ranks that have ended.
Logs read_memory(const std::vector<std::string_view>& logs);

}  // namespace rankwise::collective_log
