#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checker/explain/lanes.h"
#include "common/base/text.h"

namespace rankwise::collective_log {

enum class Cause { Mismatch, Absent, Cycle, Swapped };

/// Points into the logs that it was found in.
struct Fault {
  Cause cause;
  /// Of a mismatch: "op", "shape", "dtype", "reduce_op" or "root".
  std::string field;
  /// Those at fault, or all involved where no side can be told.
  std::vector<int> ranks;
  std::string detail;
  /// For a cycle, the first `cycle_length` each wait for the rank of the next, in a ring.
  std::vector<CallRef> calls;
  size_t cycle_length = 0;
};

/// The earliest call that ranks made with different arguments, or in different orders.
std::optional<Fault> find_disagreement(const Lanes& lanes);

/// Why calls did not complete, given that ranks agree on those that they made.
std::optional<Fault> find_hang(const Lanes& lanes);

/// "all_reduce at train.py:41"
inline std::string mention(const Logs& logs, CallRef call) {
  return printable(logs.arguments[call->arguments].op) + " at " + where(logs.frames[call->frames]);
}

}  // namespace rankwise::collective_log
