#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checker/explain/lanes.h"
#include "checker/trace/frames.h"
#include "common/base/text.h"

namespace rankwise::collective_log {

enum class Cause { Mismatch, Absent, Cycle, Swapped, Extra, Refused };

/// Points into the logs that it was found in.
struct Fault {
  Cause cause;
  /// Of a mismatch: "op", "shape", "dtype", "reduce_op", "root" or "ranks".
  std::string field;
  /// Those at fault, or all involved where no side can be told.
  std::vector<int> ranks;
  std::string detail;
  /// For a cycle, the first `cycle_length` each wait for the rank of the next, in a ring.
  std::vector<CallRef> calls;
  size_t cycle_length = 0;
  /// Whether all was well until some ranks failed to come.
  bool is_only_a_wait = false;
  /// False if a log that is missing could have told another story.
  bool is_proven = true;
};

/// The earliest call that ranks made with different arguments, or in different orders.
std::optional<Fault> find_disagreement(const Lanes& lanes);

/// Why calls did not complete, given that ranks agree on those that they made.
std::optional<Fault> find_hang(const Lanes& lanes);

/// The backend's own words on a call that it gave up on or turned down, or nothing.
inline std::string backend_error(const Logs& logs, CallRef call) {
  const auto& errors = logs.ranks[call.rank].errors;
  const auto found = errors.find(call->time);
  return found == errors.end() ? "" : printable(found->second);
}

/// "all_reduce at train.py:41"
inline std::string mention(const Logs& logs, CallRef call) {
  return printable(logs.arguments[call->arguments].op) + " at " + where(logs.frames[call->frames]);
}

}  // namespace rankwise::collective_log
