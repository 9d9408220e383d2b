#include "checker/explain/cycle.h"

#include <fmt/format.h>

#include <map>
#include <set>

#include "checker/explain/mismatch.h"

namespace rankwise::collective_log {
namespace {

/// The ranks that would still be blocked if all that are not went on to make every call.
std::vector<bool> deadlocked_ranks(const Waits& waits) {
  std::vector<bool> stuck(waits.size());
  std::vector<std::vector<int>> waiters(waits.size());
  std::vector<int> freed;
  for (int rank = 0; rank < std::ssize(waits); ++rank) {
    stuck[rank] = !waits[rank].empty();
    if (!stuck[rank]) freed.push_back(rank);
    for (const Wait& wait : waits[rank]) {
      for (const int other : wait.missing) waiters[other].push_back(rank);
    }
  }
  const auto holds = [&](const Wait& wait) {
    const auto is_stuck = [&](int rank) -> bool { return stuck[rank]; };
    return wait.needs_all() ? std::ranges::any_of(wait.missing, is_stuck)
                            : std::ranges::all_of(wait.missing, is_stuck);
  };
  while (!freed.empty()) {
    std::set<int> touched;
    for (const int rank : freed) touched.insert(waiters[rank].begin(), waiters[rank].end());
    freed.clear();
    for (const int rank : touched) {
      if (!stuck[rank] || std::ranges::any_of(waits[rank], holds)) continue;
      stuck[rank] = false;
      freed.push_back(rank);
    }
  }
  return stuck;
}

/// Breadth first from `start` along waits among `stuck`: each rank reached, with the call by
/// which it is waited for.
std::map<int, CallRef> reached_from(const Waits& waits, int start, const std::vector<bool>& stuck) {
  std::map<int, CallRef> reached;
  std::vector<int> queue = {start};
  for (size_t next = 0; next < queue.size(); ++next) {
    for (const Wait& wait : waits[queue[next]]) {
      for (const int rank : wait.missing) {
        if (stuck[rank] && reached.emplace(rank, wait.call).second) queue.push_back(rank);
      }
    }
  }
  return reached;
}

std::string tell_cycle(const Logs& logs, const std::vector<CallRef>& ring) {
  if (ring.size() > 4) return fmt::format("{} ranks wait for each other in a ring.", ring.size());
  std::string text = fmt::format("Rank {}", ring[0].rank);
  for (size_t i = 0; i < ring.size(); ++i) {
    text += fmt::format("{} waits in {} for rank {}", i == 0 ? "" : ", which",
                        mention(logs, ring[i]), ring[(i + 1) % ring.size()].rank);
  }
  return text + ".";
}

}  // namespace

std::optional<Fault> find_cycle(const Logs& logs, const Waits& waits) {
  const auto stuck = deadlocked_ranks(waits);
  int start = static_cast<int>(std::ranges::find(stuck, true) - stuck.begin());
  if (start == std::ssize(waits)) return std::nullopt;
  // Each of them waits for another, so a walk comes round to a rank that is on a cycle.
  for (std::set<int> seen; seen.insert(start).second;) {
    for (const Wait& wait : waits[start]) {
      const auto next =
          std::ranges::find_if(wait.missing, [&](int rank) -> bool { return stuck[rank]; });
      if (next == wait.missing.end()) continue;
      start = *next;
      break;
    }
  }
  const auto reached = reached_from(waits, start, stuck);
  Fault fault{.cause = Cause::Cycle};
  do {
    fault.calls.push_back(reached.at(fault.calls.empty() ? start : fault.calls.back().rank));
  } while (fault.calls.back().rank != start);
  std::ranges::reverse(fault.calls);
  std::ranges::rotate(fault.calls, std::ranges::min_element(fault.calls, {}, &CallRef::rank));
  fault.cycle_length = fault.calls.size();
  fault.detail = tell_cycle(logs, fault.calls);

  // Others that the cycle waits for, and that wait for it, are as much a part of it.
  const auto ring = ranks_of(fault.calls);
  std::set<int> involved(ring.begin(), ring.end());
  for (size_t before = 0; before != involved.size();) {
    before = involved.size();
    for (const auto& [rank, by] : reached) {
      for (const Wait& wait : waits[rank]) {
        const auto is_involved = [&](int other) { return involved.contains(other); };
        if (!involved.contains(rank) && std::ranges::any_of(wait.missing, is_involved)) {
          involved.insert(rank);
          fault.calls.push_back(wait.call);
        }
      }
    }
  }
  fault.ranks.assign(involved.begin(), involved.end());
  return fault;
}

}  // namespace rankwise::collective_log
