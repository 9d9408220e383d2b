#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "checker/trace/listeners.h"

namespace rankwise {

using collective_log::Call;
using collective_log::Status;
using collective_log::TracedCall;

/// Stands in for `work`, and notes on `traced_call` when the rank waits for it and how that ends.
/// On a device, a wait only orders streams, so there it proves nothing.
c10::intrusive_ptr<c10d::Work> traced_work(c10::intrusive_ptr<c10d::Work> work,
                                           TracedCall traced_call, bool on_device,
                                           bool from_any_rank = false);

/// Whether a backend threw this for a call's arguments, and not for its transport.
bool is_argument_check(const std::exception& error);

}  // namespace rankwise
