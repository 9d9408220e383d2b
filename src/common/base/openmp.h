#pragma once

#include <functional>

// Rankwise borrows the OpenMP runtime of its process, which is torch's wherever torch is loaded. A
// second runtime would ignore torch's thread count, and its threads would compete with torch's.
namespace rankwise {

/// Calls `work(thread, threads)` on each thread of a team of at most `most`, and rethrows the first
/// error. In a process without OpenMP, the team is the caller.
void run_on_team(int most, const std::function<void(int thread, int threads)>& work);

}  // namespace rankwise
