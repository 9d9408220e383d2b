#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <set>

#include "checker/explain/cycle.h"
#include "checker/explain/departure.h"
#include "checker/explain/order.h"
#include "checker/explain/progress.h"

namespace rankwise::collective_log {
namespace {

/// From the surest cause of a hang to its surest victim. A launcher sends SIGTERM to the survivors.
enum class Suspicion { Exited, Late, Unknown, Failed };

bool has_ended(RankState state) {
  return state != RankState::Running && state != RankState::Unknown && state != RankState::Dumped;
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
    case RankState::Dumped:
      return "outside any recorded call";
    default:
      return "log missing or cut off";
  }
}

/// A rank that raises sooner than this after a queued call did not give up on that call.
constexpr int64_t kShortestTimeout = std::nano::den;

class HangFinder {
 public:
  HangFinder(const Lanes& lanes, Progress::Sends sends)
      : lanes_(lanes), logs_(lanes.logs()), progress_(lanes, sends), waits_(logs_.ranks.size()) {
    for (int rank = 0; rank < size(); ++rank) {
      suspicions_.push_back(judge(rank));
      for (const CallRef call : blocking_calls(rank)) {
        if (auto missing = progress_.missing_from(call); !missing.empty()) {
          waits_[rank].push_back({call, std::move(missing)});
        } else if (call->status == Status::Failed) {
          failed_calls_.push_back(call);
        }
      }
    }
  }

  std::optional<Fault> find() const {
    // A rank that has only started a call may be doing something else.
    const auto is_started = [](CallRef call) { return call->status == Status::Started; };
    Waits seen = waits_;
    for (auto& waits : seen)
      std::erase_if(waits, [&](const Wait& w) { return is_started(w.call); });
    if (auto fault = find_cycle(logs_, seen)) return fault;
    if (auto fault = find_cycle(logs_, waits_);
        fault && std::ranges::all_of(fault->calls, is_started))
      return fault;
    if (auto fault = find_absence(waits_)) return fault;
    if (auto fault = find_absence(seen)) return fault;
    if (auto fault = find_failed_call()) return fault;
    if (auto fault = find_unanswered()) return fault;
    return find_refused_call();
  }

 private:
  int size() const { return static_cast<int>(logs_.ranks.size()); }
  RankState state(int rank) const { return logs_.ranks[rank].state; }
  Suspicion suspicion(int rank) const { return suspicions_[rank]; }

  Suspicion judge(int rank) const {
    if (logs_.ranks[rank].failed != 0) return Suspicion::Failed;
    if (state(rank) == RankState::Finished) return Suspicion::Exited;
    if (state(rank) == RankState::Unknown || progress_.may_wait_unseen(rank))
      return Suspicion::Unknown;
    const bool has_exited = state(rank) == RankState::Raised || state(rank) == RankState::Died;
    return has_exited ? Suspicion::Exited : Suspicion::Late;
  }

  /// Where a rank stands, or stood when it first failed.
  std::vector<CallRef> blocking_calls(int rank) const {
    std::vector<CallRef> calls;
    for (const Status status :
         {Status::Failed, Status::Waiting, Status::Promised, Status::Started}) {
      const bool is_seen = status == Status::Failed || status == Status::Waiting;
      // Of one lane, the first call holds up the others.
      std::set<std::tuple<uint32_t, Direction, int, int>> blocked;
      for (const Entry& entry : is_seen ? lanes_.calls_of(rank) : progress_.reached_by(rank)) {
        const std::tuple lane(entry.group, entry.direction, entry.peer, entry.tag);
        if (entry.status != status || blocked.contains(lane)) continue;
        if (!is_seen && !may_block({rank, &entry})) continue;
        blocked.insert(lane);
        calls.push_back({rank, &entry});
      }
      if (!calls.empty() || state(rank) == RankState::Finished) break;
    }
    return calls;
  }

  /// Of a queued call, whose end the log would not show. Once all have reached it, it ends.
  bool may_block(CallRef call) const {
    const auto missing = progress_.missing_from(call);
    if (missing.empty()) return false;
    const RankLog& log = logs_.ranks[call.rank];
    const auto was_stopped = [&](int rank) { return state(rank) == RankState::Terminated; };
    if (log.state == RankState::Raised && log.active - call->time < kShortestTimeout &&
        std::ranges::all_of(missing, was_stopped))
      return false;
    // A receive may be posted long ahead, or just in case.
    const bool is_posted = call->status == Status::Started && call->direction == Direction::Receive;
    return !is_posted ||
           std::all_of(call.entry, log.entries.data() + log.entries.size(), is_queued);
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
  std::optional<Fault> find_absence(const Waits& by_rank) const {
    std::optional<Wait> first;
    const auto urgency = [&](const Wait& w) {
      return std::pair(suspicion(w.missing[0]), w.call->time);
    };
    for (const auto& waits : by_rank) {
      for (Wait wait : waits) {
        std::erase_if(wait.missing, [&](int rank) { return !by_rank[rank].empty(); });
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
    Fault fault{.cause = Cause::Absent,
                .ranks = wait.missing,
                .calls = matching_calls(call),
                .is_only_a_wait = true};
    fault.detail = fmt::format("The {} of {} on group {} was never answered by {}.",
                               mention(logs_, call), describe_ranks(ranks_of(fault.calls)),
                               describe(logs_.groups[call->group]), describe_states(fault.ranks));
    fault.is_proven =
        suspicion(wait.missing[0]) != Suspicion::Unknown ||
        (call->status == Status::Failed && state(wait.missing[0]) == RankState::Unknown);
    if (call->direction != Direction::Collective) return fault;
    if (call->tag == kNewGroupTag) fault.detail += fmt::format(" {}", kGroupRule);
    const Lane theirs = lanes_.find(fault.ranks[0], call->group, call->direction, 0, call->tag);
    const auto skipped = skipped_call(theirs, lanes_.lane_of(call));
    if (!skipped || !fault.is_proven) return fault;
    Side with;
    Side without;
    for (const CallRef other : matching_calls(*skipped))
      (other->frames == (*skipped)->frames ? with : without).push_back(other);
    Fault earlier = skip_or_extra(lanes_, without, with);
    earlier.detail +=
        " The calls since then combined tensors that do not belong together. " + fault.detail;
    earlier.calls.insert(earlier.calls.end(), fault.calls.begin(), fault.calls.end());
    return earlier;
  }

  std::string describe_failure(CallRef call) const {
    return fmt::format("The {} on group {} failed", mention(logs_, call),
                       describe(logs_.groups[call->group]));
  }

  /// Ranks that ended in the middle of a call that failed on others.
  std::optional<Fault> find_exit_during_call(CallRef call) const {
    Fault fault{.cause = Cause::Absent, .calls = matching_calls(call), .is_only_a_wait = true};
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
    Fault fault{.cause = Cause::Absent, .calls = matching_calls(call), .is_only_a_wait = true};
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
    if (suspicion(fault.ranks[0]) != Suspicion::Failed) {
      fault.detail =
          fmt::format("{} after the last call of {}.", subject, describe_states(fault.ranks));
    } else {
      const std::string error = backend_error(logs_, call);
      fault.detail =
          fmt::format("{} on every rank, though all made it alike{}", subject,
                      error.empty() ? ". Suspect the network or the timeout." : ": " + error);
    }
    return fault;
  }

  /// The backend turned down a call, and that was the end of the rank.
  std::optional<Fault> find_refused_call() const {
    Fault fault{.cause = Cause::Refused};
    for (int rank = 0; rank < size(); ++rank) {
      const auto calls = lanes_.calls_of(rank);
      if (calls.empty() || backend_error(logs_, {rank, &calls.back()}).empty() ||
          (state(rank) != RankState::Raised && state(rank) != RankState::Terminated))
        continue;
      fault.calls.push_back({rank, &calls.back()});
    }
    if (fault.calls.empty()) return std::nullopt;
    fault.ranks = ranks_of(fault.calls);
    fault.detail = fmt::format("The backend turned down the {}: {}", mention(logs_, fault.calls[0]),
                               backend_error(logs_, fault.calls[0]));
    return fault;
  }

  /// A call that nobody waited for, and that a rank ended without answering. A receive may be
  /// posted just in case, so it does not count.
  std::optional<Fault> find_unanswered() const {
    for (int rank = 0; rank < size(); ++rank) {
      for (const Lane& lane : lanes_.all_of(rank)) {
        const CallRef call = lane[lane.size() - 1];
        if (call->status == Status::Done || call->direction == Direction::Receive) continue;
        auto missing = progress_.missing_from(call);
        // Those that were stopped were merely behind a rank that went on to raise.
        std::erase_if(missing, [&](int other) {
          return !has_ended(state(other)) || logs_.ranks[other].whole_since != 0 ||
                 (state(rank) == RankState::Raised && state(other) == RankState::Terminated);
        });
        if (!missing.empty()) return absence({call, likeliest(missing)});
      }
    }
    return std::nullopt;
  }

  const Lanes& lanes_;
  const Logs& logs_;
  Progress progress_;
  std::vector<Suspicion> suspicions_;
  Waits waits_;
  std::vector<CallRef> failed_calls_;
};

}  // namespace

std::optional<Fault> find_hang(const Lanes& lanes) {
  auto fault = HangFinder(lanes, Progress::Sends::Buffered).find();
  return fault ? fault : HangFinder(lanes, Progress::Sends::Blocking).find();
}

}  // namespace rankwise::collective_log
