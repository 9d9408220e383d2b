#pragma once

#include "checker/check/state_map.h"

namespace rankwise::check {

/// Ranks may hold one tensor under one name, and yet not as replicas. This marks, from what the
/// steps did with them, the copies that lie idle, that agree only later, or that are a rank's own.
void sort_out_replicas(StateMap& map, const RunLog& reference);

}  // namespace rankwise::check
