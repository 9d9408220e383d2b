#pragma once

namespace rankwise {

/// While one exists, every call on a c10d::ProcessGroup is announced: a kernel on the dispatcher's
/// BackendSelect key of each c10d operator sees it pass.
class OperatorTap {
 public:
  OperatorTap();
  ~OperatorTap();
  OperatorTap(const OperatorTap&) = delete;
  OperatorTap& operator=(const OperatorTap&) = delete;
};

}  // namespace rankwise
