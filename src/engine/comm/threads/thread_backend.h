#pragma once

#include <memory>

#include "engine/comm/threads/switchboard.h"

namespace rankwise {

/// Local rank `rank`'s end of a group of threads that `Switchboard::open_group` has numbered.
c10::intrusive_ptr<c10d::Backend> thread_backend(std::shared_ptr<Switchboard> switchboard,
                                                 int group, int rank, int size, Seconds timeout);

}  // namespace rankwise
