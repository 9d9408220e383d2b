#include <fmt/format.h>

#include <array>
#include <limits>
#include <map>
#include <set>
#include <unordered_set>

#include "checker/explain/departure.h"
#include "checker/explain/mismatch.h"
#include "checker/explain/order.h"

namespace rankwise::collective_log {
namespace {

/// How many frames count as a call's site, in the order tried.
constexpr std::array<size_t, 5> kDepths = {1, 2, 3, 4, SIZE_MAX};

/// Walks the lanes of one group, or of one sender and its receiver, in step.
class Walk {
 public:
  Walk(const Lanes& lanes, const std::vector<Sites>& sites, const std::vector<Lane>& parties)
      : lanes_(lanes), logs_(lanes.logs()), sites_(sites) {
    for (const Lane& lane : parties) {
      if (lane.size() > 0) members_.emplace(lane.rank, Member{lane, out_of_turn(lane)});
    }
  }

  std::optional<Fault> first_fault() {
    const auto is_barrier = [&](CallRef call) {
      return logs_.arguments[call->arguments].op.ends_with("barrier");
    };
    const auto is_out_of_turn = [&](CallRef call) -> bool {
      const Member& member = members_.at(call.rank);
      return member.is_out_of_turn[member.next - 1];
    };
    while (step()) {
      const CallRef first = calls_[0];
      const auto all = [&](auto field) {
        return std::ranges::all_of(
            calls_, [&](CallRef c) { return c.entry->*field == first.entry->*field; });
      };
      const bool is_collective = first->direction == Direction::Collective;
      // One barrier is as good as another.
      if (is_collective && !all(&Entry::frames) && !std::ranges::all_of(calls_, is_barrier)) {
        for (size_t depth = 0; depth < kDepths.size(); ++depth) {
          if (auto fault = find_swap(depth)) return fault;
        }
      }
      if (all(&Entry::arguments) && logs_.arguments[first->arguments].sent.empty()) continue;
      if (!is_collective && std::ranges::any_of(calls_, is_out_of_turn)) continue;
      if (!is_news()) continue;
      if (auto fault = find_mismatch(logs_, calls_)) {
        const auto sides = sides_by(sites_.back());
        const auto departure =
            is_collective && sides.size() == 2 ? find_departure(lanes_, sides) : std::nullopt;
        return departure ? departure : fault;
      }
    }
    return std::nullopt;
  }

 private:
  struct SwapSearch {
    /// After a search for a swap has failed, none is made up to this call, to bound their cost.
    uint64_t searched = 0;
    std::unordered_set<uint64_t> repertoire;

    bool ever_makes(const Lane& lane, const Sites& sites, CallRef call) {
      if (repertoire.empty()) {
        for (size_t i = 0; i < lane.size(); ++i) repertoire.insert(sites.identity(lane[i]));
      }
      return repertoire.contains(sites.identity(call));
    }
  };

  struct Member {
    Lane lane;
    std::vector<bool> is_out_of_turn;
    size_t next = 0;
    std::array<SwapSearch, kDepths.size()> searches;
  };

  /// Gathers the calls with the next sequence number.
  bool step() {
    calls_.clear();
    uint64_t least = std::numeric_limits<uint64_t>::max();
    for (const auto& [rank, member] : members_) {
      if (member.next < member.lane.size()) {
        least = std::min(least, member.lane[member.next]->sequence);
      }
    }
    for (auto& [rank, member] : members_) {
      if (member.next < member.lane.size() && member.lane[member.next]->sequence == least) {
        calls_.push_back(member.lane[member.next++]);
      }
    }
    return !calls_.empty();
  }

  /// Whether these ranks have not yet been checked with these arguments.
  bool is_news() {
    std::vector<uint64_t> key(calls_.size());
    std::ranges::transform(calls_, key.begin(), [](CallRef call) {
      return static_cast<uint64_t>(call.rank) << 32 | call->arguments;
    });
    return checked_.insert(std::move(key)).second;
  }

  std::vector<Side> sides_by(const Sites& sites) const {
    return sides_of(calls_, [&](CallRef a, CallRef b) { return sites.site(a) == sites.site(b); });
  }

  std::optional<Fault> find_swap(size_t depth) {
    const Sites& sites = sites_[depth];
    const auto sides = sides_by(sites);
    const CallRef usual = sides[0][0];
    Member& model = members_.at(usual.rank);
    Side swapped;
    size_t length = 0;
    for (const CallRef call : calls_) {
      if (sites.site(call) == sites.site(usual)) continue;
      Member& member = members_.at(call.rank);
      SwapSearch& search = member.searches[depth];
      if (call->sequence <= search.searched ||
          !model.searches[depth].ever_makes(model.lane, sites, call) ||
          !search.ever_makes(member.lane, sites, usual)) {
        continue;
      }
      if (const auto run = swap_length(sites, model.lane, member.lane, call->sequence)) {
        swapped.push_back(call);
        length = std::max(length, *run);
      } else {
        search.searched = call->sequence + kLongestSwap / 64;
      }
    }
    if (swapped.empty()) return std::nullopt;
    // In a loop, a rank that has skipped a call looks as if it had swapped every pair since.
    const Lane& odd = members_.at(swapped[0].rank).lane;
    if (runs_ahead(odd, model.lane, usual->sequence))
      return skip_or_extra(lanes_, swapped, sides[0]);
    if (runs_ahead(model.lane, odd, usual->sequence))
      return skip_or_extra(lanes_, sides[0], swapped);
    const bool most_swapped = swapped.size() > sides[0].size();
    Fault fault = blame(Cause::Swapped, most_swapped ? std::vector{swapped, sides[0]}
                                                     : std::vector{sides[0], swapped});
    fault.detail = fmt::format(
        "{} begins a run of {} calls that the ranks make in different orders: {} began with {}, "
        "but {} with {}. {}",
        describe_position(logs_, usual), length, describe_ranks(ranks_of(sides[0])),
        mention(logs_, usual), describe_ranks(ranks_of(swapped)), mention(logs_, swapped[0]),
        usual->tag == kNewGroupTag ? kGroupRule
                                   : "Tensors that do not belong together were combined.");
    return fault;
  }

  const Lanes& lanes_;
  const Logs& logs_;
  const std::vector<Sites>& sites_;
  std::map<int, Member> members_;
  std::vector<CallRef> calls_;
  std::set<std::vector<uint64_t>> checked_;
};

/// A disagreement exists from when its last call was made.
int64_t time_of(const Fault& fault) {
  return std::ranges::max(fault.calls, {}, [](CallRef call) { return call->time; })->time;
}

}  // namespace

std::optional<Fault> find_disagreement(const Lanes& lanes) {
  const Logs& logs = lanes.logs();
  std::vector<Sites> sites;
  sites.reserve(kDepths.size());
  for (const size_t depth : kDepths) sites.emplace_back(logs, depth);
  std::optional<Fault> first;
  std::set<std::pair<uint32_t, int>> walked;
  for (int rank = 0; rank < std::ssize(logs.ranks); ++rank) {
    for (const Lane& lane : lanes.all_of(rank)) {
      const CallRef call = lane[0];
      if (call->direction == Direction::Receive) continue;
      if (call->direction == Direction::Collective &&
          !walked.emplace(call->group, call->tag).second)
        continue;
      auto parties = lanes.partners_of(call);
      parties.push_back(lane);
      auto fault = Walk(lanes, sites, parties).first_fault();
      if (fault && (!first || time_of(*fault) < time_of(*first))) first = std::move(fault);
    }
  }
  return first;
}

}  // namespace rankwise::collective_log
