#pragma once

#include "checker/check/state_map.h"
#include "rankwise/report.h"

namespace rankwise::check {

/// Ranks may hold one tensor under one name, and yet not as replicas. This marks, from what the
/// steps did with them, the copies that lie idle, that agree only later, or that are a rank's own.
void sort_out_replicas(StateMap& map, const RunLog& reference);

/// The tensors that `report` finds fault with, if all of them only begin with replicas that differ,
/// and no step trains or changes them. Otherwise none.
std::vector<std::string> idle_replicas_at_fault(const StateMap& map, const Report& report);

}  // namespace rankwise::check
