#pragma once

#include "checker/explain/mismatch.h"

// Two sides of a group reached one collective from different lines. Which of them left the usual
// way, and did it skip a call or make an extra one? Earlier rounds and the program's loops tell.
namespace rankwise::collective_log {

/// `sides` are two, the larger first. Nothing if neither the rounds nor the loops decide.
std::optional<Fault> find_departure(const Lanes& lanes, const std::vector<Side>& sides);

/// Where the calls that follow show that the ranks of `without` lack the call of `with`.
Fault skip_or_extra(const Lanes& lanes, const Side& without, const Side& with);

}  // namespace rankwise::collective_log
