#pragma once

#include <algorithm>
#include <functional>

#include "checker/explain/fault.h"

namespace rankwise::collective_log {

constexpr std::string_view kGroupRule =
    "Every rank must make every group, in one order, also those that it is not in.";

/// Checks the arguments of one collective, or of one send and its receive.
std::optional<Fault> find_mismatch(const Logs& logs, const std::vector<CallRef>& calls);

/// Calls that are alike in some respect.
using Side = std::vector<CallRef>;

/// Largest first.
template <typename Alike>
std::vector<Side> sides_of(const std::vector<CallRef>& calls, Alike alike) {
  std::vector<Side> sides;
  for (const CallRef call : calls) {
    const auto side = std::ranges::find_if(sides, [&](const Side& s) { return alike(s[0], call); });
    (side == sides.end() ? sides.emplace_back() : *side).push_back(call);
  }
  std::ranges::stable_sort(sides, std::greater(), &Side::size);
  return sides;
}

std::vector<int> ranks_of(const Side& side);

/// Blames all but the largest side, or all if there is no one largest. Lists the blamed first.
Fault blame(Cause cause, const std::vector<Side>& sides);

/// "Collective 7 of group world (ranks 0-3)", "Message 2 from rank 0 to rank 1 on group ..."
std::string describe_position(const Logs& logs, CallRef call);

}  // namespace rankwise::collective_log
