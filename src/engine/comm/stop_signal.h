#pragma once

namespace rankwise {

/// While one exists, SIGTERM only sets the flag behind `stop_requested`, which this process shares
/// with those that it forks.
class StopSignal {
 public:
  StopSignal();
  ~StopSignal();
  StopSignal(const StopSignal&) = delete;
  StopSignal& operator=(const StopSignal&) = delete;
};

}  // namespace rankwise
