#pragma once

#include <memory>
#include <string>
#include <vector>

#include "checker/trace/listeners.h"
#include "engine/comm/rank.h"

namespace rankwise {

/// The last few thousand calls of each rank on this host, so that a failure explains itself without
/// a trace. Ranks that are forked later write to the same memory.
class MemoryLogs {
 public:
  explicit MemoryLogs(int ranks);

  /// Runs `body` as a rank of `world`, and logs its calls.
  Outcome run(LaunchedWorld& world, const Body& body) const;

  /// Adds the cause to a failure in the transport, which names the rank that waited.
  void explain(std::optional<Failure>& failure) const;

 private:
  std::vector<std::shared_ptr<collective_log::Writer>> logs_;
};

}  // namespace rankwise
