#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <set>

#include "checker/explain/cycle.h"
#include "checker/explain/mismatch.h"
#include "checker/explain/order.h"

namespace rankwise::collective_log {
namespace {

/// From the surest cause of a hang to its surest victim. A launcher sends SIGTERM to the survivors.
enum class Suspicion { Exited, Late, Unknown, Failed };

bool has_ended(RankState state) {
  return state != RankState::Running && state != RankState::Unknown;
}

std::string_view describe_state(RankState state) {
  switch (state) {
    case RankState::Running:
      return "still running, outside any traced call";
    case RankState::Finished:
      return "finished";
    case RankState::Raised:
      return "ended with an error";
    case RankState::Terminated:
      return "ended by SIGTERM";
    case RankState::Died:
      return "killed or crashed";
    default:
      return "log missing or cut off";
  }
}

class HangFinder {
 public:
  explicit HangFinder(const Lanes& lanes)
      : lanes_(lanes), logs_(lanes.logs()), waits_(logs_.ranks.size()) {
    for (int rank = 0; rank < size(); ++rank) {
      for (const CallRef call : blocking_calls(rank)) {
        if (auto missing = missing_from(call); !missing.empty()) {
          waits_[rank].push_back({call, std::move(missing)});
        } else if (call->status == Status::Failed) {
          failed_calls_.push_back(call);
        }
      }
    }
  }

  std::optional<Fault> find() const {
    if (auto fault = find_cycle(logs_, waits_)) return fault;
    if (auto fault = find_absence()) return fault;
    if (auto fault = find_failed_call()) return fault;
    return find_unanswered();
  }

 private:
  int size() const { return static_cast<int>(logs_.ranks.size()); }
  RankState state(int rank) const { return logs_.ranks[rank].state; }

  /// Where a rank stands, or stood when it first failed.
  std::vector<CallRef> blocking_calls(int rank) const {
    std::vector<CallRef> calls;
    for (const Status status : {Status::Failed, Status::Waiting, Status::Promised}) {
      for (const Entry& entry : lanes_.calls_of(rank)) {
        if (entry.status != status) continue;
        // The log may not show the end of a call that is under way. Once all have made it, it ends.
        const CallRef call{rank, &entry};
        if (status != Status::Promised || !missing_from(call).empty()) calls.push_back(call);
      }
      if (!calls.empty() || state(rank) == RankState::Finished) break;
    }
    // Of one lane, the first call holds up the others.
    std::set<const uint32_t*> seen;
    std::erase_if(calls,
                  [&](CallRef c) { return !seen.insert(lanes_.lane_of(c).order.data()).second; });
    return calls;
  }

  static uint64_t last_sequence(const Lane& lane) {
    return lane.size() == 0 ? 0 : lane[lane.size() - 1]->sequence;
  }

  std::vector<int> missing_from(CallRef call) const {
    std::vector<int> missing;
    for (const Lane& partner : lanes_.partners_of(call)) {
      if (call->peer == kAnyRank) {
        const Lane heard =
            lanes_.find(call.rank, call->group, call->direction, partner.rank, call->tag);
        if (last_sequence(partner) > last_sequence(heard)) return {};
      } else if (last_sequence(partner) >= call->sequence ||
                 (call->direction == Direction::Send &&
                  lanes_.find(partner.rank, call->group, Direction::Receive, kAnyRank, call->tag)
                          .size() > 0)) {
        continue;
      }
      missing.push_back(partner.rank);
    }
    return missing;
  }

  Suspicion suspicion(int rank) const {
    if (logs_.ranks[rank].failed != 0) return Suspicion::Failed;
    if (state(rank) == RankState::Unknown) return Suspicion::Unknown;
    const bool might_yet_come =
        state(rank) == RankState::Terminated || state(rank) == RankState::Running;
    return might_yet_come ? Suspicion::Late : Suspicion::Exited;
  }

  std::vector<int> likeliest(std::vector<int> suspects) const {
    const Suspicion least =
        suspicion(std::ranges::min(suspects, {}, [&](int r) { return suspicion(r); }));
    std::erase_if(suspects, [&](int rank) { return suspicion(rank) > least; });
    return suspects;
  }

  /// "ranks 1, 2 (finished) and rank 3 (killed or crashed)"
  std::string describe_states(const std::vector<int>& ranks) const {
    std::map<RankState, std::vector<int>> by_state;
    for (const int rank : ranks) by_state[state(rank)].push_back(rank);
    std::vector<std::string> clauses;
    clauses.reserve(by_state.size());
    for (const auto& [state, alike] : by_state) {
      clauses.push_back(fmt::format("{} ({})", describe_ranks(alike), describe_state(state)));
    }
    return fmt::format("{}", fmt::join(clauses, " and "));
  }

  /// Follows the waits to ranks that wait for nobody.
  std::optional<Fault> find_absence() const {
    std::optional<Wait> first;
    const auto urgency = [&](const Wait& w) {
      return std::pair(suspicion(w.missing[0]), w.call->time);
    };
    for (const auto& waits : waits_) {
      for (Wait wait : waits) {
        std::erase_if(wait.missing, [&](int rank) { return !waits_[rank].empty(); });
        if (wait.missing.empty()) continue;
        wait.missing = likeliest(wait.missing);
        if (!first || urgency(wait) < urgency(*first)) first = wait;
      }
    }
    if (!first) return std::nullopt;
    if (suspicion(first->missing[0]) != Suspicion::Exited) {
      // They may only have been on their way when another rank brought the job down.
      if (auto fault = find_exit_during_call(first->call)) return fault;
      if (suspicion(first->missing[0]) != Suspicion::Late && !failed_calls_.empty())
        return find_failed_call();
    }
    return absence(*first);
  }

  /// `call` and the calls of its partners that belong with it.
  Side matching_calls(CallRef call) const {
    Side calls = {call};
    if (call->peer == kAnyRank) return calls;
    for (const Lane& partner : lanes_.partners_of(call)) {
      const size_t position = partner.position_of(call->sequence);
      if (position < partner.size() && partner[position]->sequence == call->sequence) {
        calls.push_back(partner[position]);
      }
    }
    std::ranges::sort(calls, {}, &CallRef::rank);
    return calls;
  }

  Fault absence(const Wait& wait) const {
    const CallRef call = wait.call;
    Fault fault{.cause = Cause::Absent, .ranks = wait.missing, .calls = matching_calls(call)};
    fault.detail = fmt::format("The {} of {} on group {} was never answered by {}.",
                               mention(logs_, call), describe_ranks(ranks_of(fault.calls)),
                               describe(logs_.groups[call->group]), describe_states(fault.ranks));
    if (call->direction != Direction::Collective) return fault;
    const Lane theirs = lanes_.find(fault.ranks[0], call->group, call->direction);
    if (const auto skipped = skipped_call(theirs, lanes_.lane_of(call))) {
      fault.detail += fmt::format(
          " Rank {} has been ahead since collective {}, where it skipped {}; the calls since then "
          "combined tensors that do not belong together.",
          theirs.rank, (*skipped)->sequence, mention(logs_, *skipped));
      const Side earlier = matching_calls(*skipped);
      fault.calls.insert(fault.calls.begin(), earlier.begin(), earlier.end());
    }
    return fault;
  }

  std::string describe_failure(CallRef call) const {
    return fmt::format("The {} on group {} failed", mention(logs_, call),
                       describe(logs_.groups[call->group]));
  }

  /// Ranks that ended in the middle of a call that failed on others.
  std::optional<Fault> find_exit_during_call(CallRef call) const {
    Fault fault{.cause = Cause::Absent, .calls = matching_calls(call)};
    if (std::ranges::none_of(fault.calls, [](CallRef c) { return c->status == Status::Failed; })) {
      return std::nullopt;
    }
    for (const CallRef other : fault.calls) {
      if (suspicion(other.rank) == Suspicion::Exited && other->status != Status::Done) {
        fault.ranks.push_back(other.rank);
      }
    }
    if (fault.ranks.empty()) return std::nullopt;
    fault.detail = fmt::format("{}, left in the middle by {}.", describe_failure(call),
                               describe_states(fault.ranks));
    return fault;
  }

  /// A call failed though all its ranks made it: one of them died in it, or came too late.
  std::optional<Fault> find_failed_call() const {
    if (failed_calls_.empty()) return std::nullopt;
    const CallRef call =
        std::ranges::min(failed_calls_, {}, [&](CallRef c) { return logs_.ranks[c.rank].failed; });
    if (auto fault = find_exit_during_call(call)) return fault;
    Fault fault{.cause = Cause::Absent, .calls = matching_calls(call)};
    const std::string subject = describe_failure(call);
    for (const CallRef other : fault.calls) {
      if (other->time > logs_.ranks[call.rank].failed) fault.ranks.push_back(other.rank);
    }
    if (!fault.ranks.empty()) {
      fault.detail = fmt::format("{}: {} came only after rank {} had given up waiting.", subject,
                                 describe_ranks(fault.ranks), call.rank);
      return fault;
    }
    fault.ranks = likeliest(ranks_of(fault.calls));
    fault.detail =
        suspicion(fault.ranks[0]) == Suspicion::Failed
            ? subject +
                  " on every rank, though all made it alike. Suspect the network or the timeout."
            : fmt::format("{} after the last call of {}.", subject, describe_states(fault.ranks));
    return fault;
  }

  /// A call that nobody waited for, and that a rank ended without answering. A receive may be
  /// posted just in case, so it does not count.
  std::optional<Fault> find_unanswered() const {
    for (int rank = 0; rank < size(); ++rank) {
      for (const Lane& lane : lanes_.all_of(rank)) {
        const CallRef call = lane[lane.size() - 1];
        if (call->status == Status::Done || call->direction == Direction::Receive) continue;
        auto missing = missing_from(call);
        std::erase_if(missing,
                      [&](int r) { return !has_ended(state(r)) || logs_.ranks[r].has_gap; });
        if (!missing.empty()) return absence({call, likeliest(missing)});
      }
    }
    return std::nullopt;
  }

  const Lanes& lanes_;
  const Logs& logs_;
  Waits waits_;
  std::vector<CallRef> failed_calls_;
};

}  // namespace

std::optional<Fault> find_hang(const Lanes& lanes) { return HangFinder(lanes).find(); }

}  // namespace rankwise::collective_log
