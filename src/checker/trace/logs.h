#pragma once

#include <map>
#include <string>
#include <vector>

#include "checker/trace/format.h"

namespace rankwise::collective_log {

/// What became of a rank. `Unknown` if its log is missing or lacks its end, and `Dumped` if it is
/// a flight recorder's, which does not say.
enum class RankState { Unknown, Running, Finished, Raised, Terminated, Died, Dumped };

struct RankLog {
  RankState state = RankState::Unknown;
  /// If calls have been overwritten, the time of the first one after them; otherwise 0.
  int64_t whole_since = 0;
  /// When a call first failed, or 0.
  int64_t failed = 0;
  /// When it last wrote.
  int64_t active = 0;
  /// In the order made. Their ids index the tables of `Logs`.
  std::vector<Entry> entries;
  /// What the backend said, by the time of the call.
  std::map<int64_t, std::string> errors;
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

}  // namespace rankwise::collective_log
