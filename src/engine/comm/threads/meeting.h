#pragma once

#include <atomic>
#include <condition_variable>
#include <optional>
#include <vector>

#include "engine/comm/transfer.h"

namespace rankwise {

/// What one thread rank brings to a collective or a message.
struct Offer {
  enum class Kind {
    Barrier,
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    Message
  };
  Kind kind;
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> outputs;
  Reduction reduction = Reduction::Sum;
  int64_t root = 0;
};

/// One collective or message among threads. Once every seat is taken it is cut into slices, which
/// whoever waits for it takes in turn. So it never needs a rank that is busy elsewhere, and the
/// result does not depend on who did which slice.
class Meeting {
 public:
  enum class Stage { Gathering, Ready, Done };

  explicit Meeting(int seats) : offers_(seats), vacant_(seats) {}

  bool is_taken(int seat) const { return offers_[seat].has_value(); }
  /// Returns whether that was the last seat.
  bool take(int seat, Offer offer);

  /// Turns the offers into slices, or returns false if they disagree.
  bool plan();
  bool is_small() const { return slices_.size() <= 1; }
  /// Does slices until none is unclaimed. Returns true to the one caller that finished the last.
  bool work();

  /// Written under the mutex of the `Switchboard`, which also guards the two members after it.
  std::atomic<Stage> stage = Stage::Gathering;
  std::condition_variable advanced;
  int blocked_ranks = 0;

 private:
  struct Slice {
    size_t transfer;
    int64_t begin;
    int64_t end;
  };

  std::vector<std::optional<Offer>> offers_;
  int vacant_;
  std::vector<Transfer> transfers_;
  std::vector<Slice> slices_;
  std::atomic<size_t> claimed_ = 0;
  std::atomic<size_t> finished_ = 0;
};

}  // namespace rankwise
