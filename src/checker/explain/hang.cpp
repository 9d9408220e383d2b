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
enum class Role { Gone, Late, Unseen, Casualty };

bool has_ended(Fate fate) { return fate != Fate::Running && fate != Fate::Unknown; }

std::string_view tell(Fate fate) {
  switch (fate) {
    case Fate::Running:
      return "still running, outside any traced call";
    case Fate::Finished:
      return "finished";
    case Fate::Raised:
      return "ended with an error";
    case Fate::Terminated:
      return "ended by SIGTERM";
    case Fate::Died:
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
          broken_.push_back(call);
        }
      }
    }
  }

  std::optional<Fault> find() const {
    if (auto fault = find_cycle(logs_, waits_)) return fault;
    if (auto fault = find_absence()) return fault;
    if (auto fault = find_breakage()) return fault;
    return find_unanswered();
  }

 private:
  int size() const { return static_cast<int>(logs_.ranks.size()); }
  Fate fate(int rank) const { return logs_.ranks[rank].fate; }

  /// Where a rank stands, or stood when it first failed.
  std::vector<CallRef> blocking_calls(int rank) const {
    std::vector<CallRef> calls;
    for (const Status status : {Status::Failed, Status::Waiting, Status::Promised}) {
      for (const Entry& entry : lanes_.calls_of(rank)) {
        if (entry.status == status) calls.push_back({rank, &entry});
      }
      if (!calls.empty() || fate(rank) == Fate::Finished) break;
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

  Role role(int rank) const {
    if (logs_.ranks[rank].failed != 0) return Role::Casualty;
    if (fate(rank) == Fate::Unknown) return Role::Unseen;
    const bool might_yet_come = fate(rank) == Fate::Terminated || fate(rank) == Fate::Running;
    return might_yet_come ? Role::Late : Role::Gone;
  }

  std::vector<int> likeliest(std::vector<int> suspects) const {
    const Role least = role(std::ranges::min(suspects, {}, [&](int r) { return role(r); }));
    std::erase_if(suspects, [&](int rank) { return role(rank) > least; });
    return suspects;
  }

  /// "ranks 1, 2 (finished) and rank 3 (killed or crashed)"
  std::string tell_fates(const std::vector<int>& ranks) const {
    std::map<Fate, std::vector<int>> by_fate;
    for (const int rank : ranks) by_fate[fate(rank)].push_back(rank);
    std::vector<std::string> clauses;
    clauses.reserve(by_fate.size());
    for (const auto& [fate, alike] : by_fate) {
      clauses.push_back(fmt::format("{} ({})", describe_ranks(alike), tell(fate)));
    }
    return fmt::format("{}", fmt::join(clauses, " and "));
  }

  /// Follows the waits to ranks that wait for nobody.
  std::optional<Fault> find_absence() const {
    std::optional<Wait> first;
    const auto urgency = [&](const Wait& w) { return std::pair(role(w.missing[0]), w.call->time); };
    for (const auto& waits : waits_) {
      for (Wait wait : waits) {
        std::erase_if(wait.missing, [&](int rank) { return !waits_[rank].empty(); });
        if (wait.missing.empty()) continue;
        wait.missing = likeliest(wait.missing);
        if (!first || urgency(wait) < urgency(*first)) first = wait;
      }
    }
    if (!first) return std::nullopt;
    if (role(first->missing[0]) != Role::Gone) {
      // They may only have been on their way when another rank brought the job down.
      if (auto fault = find_death(first->call)) return fault;
      if (role(first->missing[0]) != Role::Late && !broken_.empty()) return find_breakage();
    }
    return absence(*first);
  }

  /// `call` and the calls of its partners that belong with it.
  Side attendance(CallRef call) const {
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
    Fault fault{.cause = Cause::Absent, .ranks = wait.missing, .calls = attendance(call)};
    fault.detail = fmt::format("The {} of {} on group {} was never answered by {}.",
                               mention(logs_, call), describe_ranks(ranks_of(fault.calls)),
                               describe(logs_.groups[call->group]), tell_fates(fault.ranks));
    if (call->direction != Direction::Collective) return fault;
    const Lane theirs = lanes_.find(fault.ranks[0], call->group, call->direction);
    if (const auto skipped = skipped_call(theirs, lanes_.lane_of(call))) {
      fault.detail += fmt::format(
          " Rank {} has been ahead since collective {}, where it skipped {}; the calls since then "
          "combined tensors that do not belong together.",
          theirs.rank, (*skipped)->sequence, mention(logs_, *skipped));
      const Side earlier = attendance(*skipped);
      fault.calls.insert(fault.calls.begin(), earlier.begin(), earlier.end());
    }
    return fault;
  }

  std::string tell_failure(CallRef call) const {
    return fmt::format("The {} on group {} failed", mention(logs_, call),
                       describe(logs_.groups[call->group]));
  }

  /// Ranks that ended in the middle of a call that failed on others.
  std::optional<Fault> find_death(CallRef call) const {
    Fault fault{.cause = Cause::Absent, .calls = attendance(call)};
    if (std::ranges::none_of(fault.calls, [](CallRef c) { return c->status == Status::Failed; })) {
      return std::nullopt;
    }
    for (const CallRef other : fault.calls) {
      if (role(other.rank) == Role::Gone && other->status != Status::Done) {
        fault.ranks.push_back(other.rank);
      }
    }
    if (fault.ranks.empty()) return std::nullopt;
    fault.detail =
        fmt::format("{}, left in the middle by {}.", tell_failure(call), tell_fates(fault.ranks));
    return fault;
  }

  /// A call failed though all its ranks made it: one of them died in it, or came too late.
  std::optional<Fault> find_breakage() const {
    if (broken_.empty()) return std::nullopt;
    const CallRef call =
        std::ranges::min(broken_, {}, [&](CallRef c) { return logs_.ranks[c.rank].failed; });
    if (auto fault = find_death(call)) return fault;
    Fault fault{.cause = Cause::Absent, .calls = attendance(call)};
    const std::string subject = tell_failure(call);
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
        role(fault.ranks[0]) == Role::Casualty
            ? subject +
                  " on every rank, though all made it alike. Suspect the network or the timeout."
            : fmt::format("{} after the last call of {}.", subject, tell_fates(fault.ranks));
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
                      [&](int r) { return !has_ended(fate(r)) || logs_.ranks[r].has_gap; });
        if (!missing.empty()) return absence({call, likeliest(missing)});
      }
    }
    return std::nullopt;
  }

  const Lanes& lanes_;
  const Logs& logs_;
  Waits waits_;
  std::vector<CallRef> broken_;
};

}  // namespace

std::optional<Fault> find_hang(const Lanes& lanes) { return HangFinder(lanes).find(); }

}  // namespace rankwise::collective_log
