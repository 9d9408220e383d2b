#include "checker/explain/lanes.h"

#include <algorithm>
#include <tuple>

namespace rankwise::collective_log {
namespace {

auto lane_key(const Entry& entry) {
  return std::tuple(entry.group, entry.direction, entry.peer, entry.tag);
}

}  // namespace

size_t Lane::position_of(uint64_t sequence) const {
  const auto number = [&](uint32_t index) { return entries[index].sequence; };
  return std::ranges::lower_bound(order, sequence, {}, number) - order.begin();
}

Lanes::Lanes(const Logs& logs) : logs_(logs) {
  for (const auto& log : logs.ranks) {
    const auto& entries = log.entries;
    size_t count = entries.size();
    while (log.failed != 0 && count > 0 && entries[count - 1].time > log.failed) --count;
    counts_.push_back(count);
    auto& order = orders_.emplace_back();
    order.reserve(count);
    for (uint32_t index = 0; index < count; ++index) {
      if (entries[index].status != Status::Refused) order.push_back(index);
    }
    std::ranges::sort(order, {}, [&](uint32_t index) {
      return std::pair(lane_key(entries[index]), entries[index].sequence);
    });
  }
}

std::span<const Entry> Lanes::calls_of(int rank) const {
  return std::span(logs_.ranks[rank].entries).first(counts_[rank]);
}

Lane Lanes::find(int rank, uint32_t group, Direction direction, int peer, int tag) const {
  const Entry* entries = logs_.ranks[rank].entries.data();
  const auto key = [&](uint32_t index) { return lane_key(entries[index]); };
  const auto [first, last] =
      std::ranges::equal_range(orders_[rank], std::tuple(group, direction, peer, tag), {}, key);
  return {rank, entries, {first, last}};
}

Lane Lanes::lane_of(CallRef call) const {
  return find(call.rank, call->group, call->direction, call->peer, call->tag);
}

std::vector<Lane> Lanes::partners_of(CallRef call) const {
  const bool is_collective = call->direction == Direction::Collective;
  const auto other_way = call->direction == Direction::Send ? Direction::Receive : Direction::Send;
  if (!is_collective && call->peer != kAnyRank) {
    return {find(call->peer, call->group, other_way, call.rank, call->tag)};
  }
  std::vector<Lane> partners;
  for (const int member : logs_.groups[call->group].members) {
    if (member == call.rank) continue;
    partners.push_back(is_collective ? find(member, call->group, call->direction, 0, call->tag)
                                     : find(member, call->group, other_way, call.rank, call->tag));
  }
  return partners;
}

std::vector<Lane> Lanes::all_of(int rank) const {
  std::vector<Lane> lanes;
  const auto& order = orders_[rank];
  for (size_t at = 0; at < order.size(); at += lanes.back().size()) {
    lanes.push_back(lane_of({rank, &logs_.ranks[rank].entries[order[at]]}));
  }
  return lanes;
}

}  // namespace rankwise::collective_log
