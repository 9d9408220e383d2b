#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "engine/comm/tracing/operator_tap.h"

namespace rankwise {

/// Logs the calling rank's calls in a folder until it is destroyed. A rank's next session in the
/// same folder continues the same log. A forked child that makes calls starts a log of its own.
class TraceSession {
 public:
  /// Without a rank, the log is opened by the first call. A `world` of 0 is unknown.
  TraceSession(const std::filesystem::path& folder, std::optional<int> rank, int world);
  ~TraceSession();
  TraceSession(const TraceSession&) = delete;
  TraceSession& operator=(const TraceSession&) = delete;

  /// Records how the rank left the session.
  void end(bool raised);

  class Log;

 private:
  std::shared_ptr<Log> log_;
  OperatorTap tap_;
};

}  // namespace rankwise
