#pragma once

#include <memory>

#include "engine/comm/threads/coordinator.h"

namespace rankwise {

/// Local rank `rank`'s end of a group of threads that `Coordinator::open_group` has numbered.
c10::intrusive_ptr<c10d::Backend> thread_backend(std::shared_ptr<Coordinator> coordinator,
                                                 int group, int rank, int size, Seconds timeout);

}  // namespace rankwise
