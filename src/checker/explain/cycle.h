#pragma once

#include "checker/explain/fault.h"

namespace rankwise::collective_log {

/// A call that cannot complete until `missing` make theirs.
struct Wait {
  CallRef call;
  std::vector<int> missing;
  /// A receive from any rank needs just one of them.
  bool needs_all() const { return call->peer != kAnyRank; }
};

/// By rank.
using Waits = std::vector<std::vector<Wait>>;

std::optional<Fault> find_cycle(const Logs& logs, const Waits& waits);

}  // namespace rankwise::collective_log
