#pragma once

#include <cstdint>
#include <functional>

namespace rankwise {

/// From now on, this process's large CPU tensors come from one arena. Left to itself, malloc either
/// returns them to the system and faults them in again at each step, or keeps them among small
/// blocks that pin a third more memory.
void keep_tensor_memory();

/// The most bytes of that arena that `work` has in use at once, beyond those before it.
int64_t peak_tensor_memory(const std::function<void()>& work);

}  // namespace rankwise
