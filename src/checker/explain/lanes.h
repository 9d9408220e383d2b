#pragma once

#include <span>
#include <vector>

#include "checker/trace/logs.h"

namespace rankwise::collective_log {

/// One call of one rank.
struct CallRef {
  int rank;
  const Entry* entry;
  const Entry* operator->() const { return entry; }
};

/// One rank's calls that pair up in order with its peers': a group's collectives, or the messages
/// of one direction, peer and tag.
struct Lane {
  int rank;
  const Entry* entries;
  std::span<const uint32_t> order;

  size_t size() const { return order.size(); }
  CallRef operator[](size_t position) const { return {rank, entries + order[position]}; }
  uint64_t last_sequence() const { return order.empty() ? 0 : entries[order.back()].sequence; }
  /// The first position whose sequence number is not below `sequence`.
  size_t position_of(uint64_t sequence) const;
};

/// Finds lanes. It leaves out refused calls, and what a rank did after its first failure.
class Lanes {
 public:
  explicit Lanes(const Logs& logs);

  const Logs& logs() const { return logs_; }
  /// The calls that count, in the order made.
  std::span<const Entry> calls_of(int rank) const;

  Lane find(int rank, uint32_t group, Direction direction, int peer = 0, int tag = 0) const;
  Lane lane_of(CallRef call) const;
  /// The lanes of the other ranks that must take part in `call`.
  std::vector<Lane> partners_of(CallRef call) const;
  std::vector<Lane> all_of(int rank) const;

 private:
  const Logs& logs_;
  std::vector<size_t> counts_;
  /// For each rank, the indices of its calls, by lane and then by sequence number.
  std::vector<std::vector<uint32_t>> orders_;
};

}  // namespace rankwise::collective_log
