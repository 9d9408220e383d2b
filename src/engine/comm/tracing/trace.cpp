#include "rankwise/trace.h"

#include <exception>

#include "checker/trace/session.h"
#include "engine/comm/tracing/operator_tap.h"

namespace rankwise {

class TraceSession {
 public:
  TraceSession(const std::filesystem::path& folder, int rank, int world)
      : log(folder, rank, world) {}

  collective_log::Session log;
  OperatorTap tap;
};

Trace::Trace(const std::filesystem::path& folder, int rank, int world_size)
    : session_(std::make_unique<TraceSession>(folder, rank, world_size)),
      exceptions_(std::uncaught_exceptions()) {}

Trace::~Trace() { session_->log.end(std::uncaught_exceptions() > exceptions_); }

}  // namespace rankwise
