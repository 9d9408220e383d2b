#pragma once

namespace rankwise {

/// From now on, this process's large CPU tensors come from one arena. Left to itself, malloc either
/// returns them to the system and faults them in again at each step, or keeps them among small
/// blocks that pin a third more memory.
void keep_tensor_memory();

}  // namespace rankwise
