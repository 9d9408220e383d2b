#pragma once

#include "engine/comm/tracing/tracer.h"

namespace rankwise {

/// While one exists, every call on a c10d::ProcessGroup is announced, from Python, C++ or compiled
/// code: a kernel on the dispatcher's BackendSelect key of each c10d operator sees it pass.
class OperatorTap {
 public:
  OperatorTap();
  ~OperatorTap();
  OperatorTap(const OperatorTap&) = delete;
  OperatorTap& operator=(const OperatorTap&) = delete;
};

/// Fills in a call's frames from an interpreter's stack, or returns false if this thread has none.
using FrameSource = bool (*)(Call& call);
void set_frame_source(FrameSource source);

}  // namespace rankwise
