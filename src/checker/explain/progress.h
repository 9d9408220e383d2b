#pragma once

#include <map>
#include <vector>

#include "checker/explain/lanes.h"

namespace rankwise::collective_log {

/// Whether the log shows neither the call's end nor a wait for it, as with any call on NCCL.
inline bool is_queued(const Entry& entry) {
  return entry.status == Status::Started || entry.status == Status::Promised;
}

/// How far each rank can have come, from the calls that all have issued.
///
/// A host runs ahead of its device, which takes synchronous calls in order. So a queued call has
/// been reached only once each synchronous one before it has been reached by all of its ranks.
class Progress {
 public:
  /// A small send may end in a buffer before its peer has reached the receive.
  enum class Sends { Buffered, Blocking };

  Progress(const Lanes& lanes, Sends sends);

  /// The calls up to the first that holds up the rank.
  std::span<const Entry> reached_by(int rank) const;

  /// The ranks that have not reached their part in `call`. Those whose log is missing count only
  /// against a call that is seen to block.
  std::vector<int> missing_from(CallRef call) const;

  /// Whether a queued call of the rank may be waiting for one whose log is missing.
  bool may_wait_unseen(int rank) const;

 private:
  /// Of a group's collectives: the last that all members have reached, and who is furthest behind.
  struct Answered {
    uint64_t sequence = 0;
    int laggard = -1;
  };

  bool advance(int rank);
  bool is_unknown(int rank) const { return logs_.ranks[rank].state == RankState::Unknown; }
  uint64_t reached(const Lane& lane) const;
  bool all_have_reached(CallRef collective) const;
  bool answers(const Lane& partner, CallRef call) const;
  /// How many more messages have been sent to `rank` than it has asked for by their sender's name.
  int64_t unclaimed(int rank, uint32_t group, int tag) const;

  const Lanes& lanes_;
  const Logs& logs_;
  Sends sends_;
  /// No rank has lost a call after this time.
  int64_t horizon_ = 0;
  /// For each rank, the index of the call that holds it up, or their count.
  std::vector<size_t> frontier_;
  mutable std::map<std::pair<uint32_t, int>, Answered> answered_;
};

}  // namespace rankwise::collective_log
