#pragma once

#include <filesystem>
#include <memory>
#include <optional>

namespace rankwise::collective_log {

/// Logs the calls that the calling rank announces in a folder until it is destroyed. A rank's next
/// session in the same folder continues the same log. A forked child that makes calls starts a log
/// of its own.
class Session {
 public:
  /// Without a rank, the log is opened by the first call. A `world` of 0 is unknown.
  Session(const std::filesystem::path& folder, std::optional<int> rank, int world);
  ~Session();
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  /// Records how the rank left the session.
  void end(bool raised);

  class Log;

 private:
  std::shared_ptr<Log> log_;
};

}  // namespace rankwise::collective_log
