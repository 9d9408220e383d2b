#include "checker/explain/progress.h"

#include <algorithm>

namespace rankwise::collective_log {

Progress::Progress(const Lanes& lanes, Sends sends)
    : lanes_(lanes), logs_(lanes.logs()), sends_(sends), frontier_(logs_.ranks.size()) {
  for (int rank = 0; rank < std::ssize(frontier_); ++rank) {
    horizon_ = std::max(horizon_, logs_.ranks[rank].whole_since);
    if (logs_.ranks[rank].state == RankState::Finished)
      frontier_[rank] = lanes.calls_of(rank).size();
  }
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    for (int rank = 0; rank < std::ssize(frontier_); ++rank) has_moved |= advance(rank);
  }
}

bool Progress::advance(int rank) {
  const auto calls = lanes_.calls_of(rank);
  size_t& at = frontier_[rank];
  const size_t before = at;
  for (; at < calls.size(); ++at) {
    const CallRef call{rank, &calls[at]};
    if (!is_queued(calls[at]) || call->async != 0 || call->time < horizon_) continue;
    const bool is_plain = call->direction == Direction::Collective && call->tag != kNewGroupTag;
    if (is_plain ? !all_have_reached(call) : !missing_from(call).empty()) break;
  }
  return at > before;
}

std::span<const Entry> Progress::reached_by(int rank) const {
  const auto calls = lanes_.calls_of(rank);
  return calls.first(std::min(frontier_[rank] + 1, calls.size()));
}

uint64_t Progress::reached(const Lane& lane) const {
  if (lane.size() == 0 || !is_queued(*lane[lane.size() - 1].entry)) return lane.last_sequence();
  const auto beyond = std::ranges::partition_point(
      lane.order, [&](uint32_t index) { return index <= frontier_[lane.rank]; });
  // Calls before the first that it has not reached may have been overwritten.
  return beyond == lane.order.end() ? lane.last_sequence() : lane.entries[*beyond].sequence - 1;
}

bool Progress::all_have_reached(CallRef collective) const {
  Answered& answered = answered_[{collective->group, collective->tag}];
  const auto reached_by_member = [&](int member) {
    return reached(
        lanes_.find(member, collective->group, Direction::Collective, 0, collective->tag));
  };
  if (collective->sequence <= answered.sequence) return true;
  if (answered.laggard >= 0 && reached_by_member(answered.laggard) < collective->sequence)
    return false;
  answered = {.sequence = UINT64_MAX};
  for (const int member : logs_.groups[collective->group].members) {
    if (is_unknown(member)) continue;
    if (const uint64_t own = reached_by_member(member); own <= answered.sequence)
      answered = {own, member};
  }
  return collective->sequence <= answered.sequence;
}

int64_t Progress::unclaimed(int rank, uint32_t group, int tag) const {
  int64_t count = 0;
  for (const int sender : logs_.groups[group].members) {
    const uint64_t sent = lanes_.find(sender, group, Direction::Send, rank, tag).last_sequence();
    const uint64_t heard =
        lanes_.find(rank, group, Direction::Receive, sender, tag).last_sequence();
    count += static_cast<int64_t>(sent - std::min(sent, heard));
  }
  return count;
}

bool Progress::answers(const Lane& partner, CallRef call) const {
  if (call->direction == Direction::Collective) {
    // Only its members meet when a group is made.
    const auto& members = logs_.arguments[call->arguments].members;
    const bool is_needed = members.empty() || std::ranges::count(members, partner.rank) > 0;
    return !is_needed || reached(partner) >= call->sequence;
  }
  // Each open receive from any rank takes one message that no other receive has asked for.
  const bool is_send = call->direction == Direction::Send;
  const int receiver = is_send ? partner.rank : call.rank;
  const Lane open = lanes_.find(receiver, call->group, Direction::Receive, kAnyRank, call->tag);
  const auto spare = [&] { return unclaimed(receiver, call->group, call->tag); };
  if (is_send) {
    const uint64_t received =
        sends_ == Sends::Buffered ? partner.last_sequence() : reached(partner);
    return received >= call->sequence || (open.size() > 0 && spare() <= std::ssize(open));
  }
  const int64_t ahead = std::ranges::count_if(
      open.order, [&](uint32_t index) { return open.entries + index < call.entry; });
  if (call->peer == kAnyRank) return spare() > ahead;
  return reached(partner) >= call->sequence && (ahead == 0 || spare() >= ahead);
}

std::vector<int> Progress::missing_from(CallRef call) const {
  const bool is_seen = !is_queued(*call.entry);
  if (!is_seen && (call->time < horizon_ ||
                   (call->direction == Direction::Collective && all_have_reached(call))))
    return {};
  std::vector<int> missing;
  for (const Lane& partner : lanes_.partners_of(call)) {
    const bool has_answered = (!is_seen && is_unknown(partner.rank)) || answers(partner, call);
    if (has_answered && call->peer == kAnyRank) return {};
    if (!has_answered) missing.push_back(partner.rank);
  }
  return missing;
}

bool Progress::may_wait_unseen(int rank) const {
  return std::ranges::any_of(lanes_.all_of(rank), [&](const Lane& lane) {
    const CallRef last = lane[lane.size() - 1];
    return is_queued(*last.entry) &&
           std::ranges::any_of(lanes_.partners_of(last), [&](const Lane& partner) {
             return is_unknown(partner.rank) && !answers(partner, last);
           });
  });
}

}  // namespace rankwise::collective_log
