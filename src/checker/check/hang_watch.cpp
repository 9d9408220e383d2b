#include "checker/check/hang_watch.h"

#include <fmt/format.h>

#include <algorithm>

namespace rankwise::check {
namespace {

using collective_log::Cause;
using collective_log::Explanation;
using collective_log::RankState;

constexpr Seconds kLookEvery{2};
/// For a fault that no wait can mend.
constexpr Seconds kLongestDeadlock{10};

bool blames(const Explanation& explanation, std::initializer_list<RankState> states) {
  return std::ranges::any_of(explanation.fault->ranks, [&](int rank) {
    return std::ranges::count(states, explanation.logs->ranks[rank].state) > 0;
  });
}

/// Ranks may compute for as long as they like, while none waits.
bool has_open_call(const collective_log::RankLog& log) {
  return !log.entries.empty() && log.entries.back().status != collective_log::Status::Done;
}

}  // namespace

Hang::Hang(Explanation found)
    : Error(found.fault->detail),
      explanation(std::make_shared<const Explanation>(std::move(found))) {}

void HangWatch::look() {
  if (Clock::now() - looked_ < kLookEvery) return;
  looked_ = Clock::now();
  const int64_t activity = collective_log::last_activity(trace_);
  if (std::exchange(activity_, activity) != activity || activity == 0) moved_ = looked_;
  const Seconds still = looked_ - moved_;
  if (activity == 0 || still < std::min(timeout_, kLongestDeadlock)) return;
  Explanation found = explain(collective_log::read_folder(trace_));
  if (!found.fault || std::ranges::none_of(found.logs->ranks, has_open_call)) return;
  const bool may_be_slow = found.fault->is_only_a_wait && blames(found, {RankState::Running});
  if (may_be_slow && still < timeout_) return;
  found.logs->notes.push_back(
      fmt::format("The run was ended after {:.0f} s in which no call began or ended.{}",
                  still.count(), may_be_slow ? " If a rank is only slow, raise --timeout." : ""));
  throw Hang(std::move(found));
}

void HangWatch::look_back() const {
  if (collective_log::last_activity(trace_) == 0) return;
  Explanation found = explain(collective_log::read_folder(trace_));
  if (!found.fault || found.fault->cause == Cause::Refused) return;
  // The rank's own error says more than that others missed it.
  const bool has_failed = std::ranges::any_of(found.logs->ranks, &collective_log::RankLog::failed);
  if (found.fault->is_only_a_wait &&
      (!has_failed || blames(found, {RankState::Raised, RankState::Died})))
    return;
  throw Hang(std::move(found));
}

}  // namespace rankwise::check
