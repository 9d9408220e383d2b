#pragma once

#include <atomic>
#include <condition_variable>
#include <optional>
#include <vector>

#include "engine/comm/transfer.h"

namespace rankwise {

/// What one thread rank brings to a collective or a message.
struct Operands {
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

/// One collective or message among threads. Once every member has arrived it is cut into slices,
/// which whoever waits for it takes in turn. So it never needs a rank that is busy elsewhere, and
/// the result does not depend on who did which slice.
class Collective {
 public:
  enum class Stage { Pending, Ready, Done };

  explicit Collective(int members) : operands_(members), missing_(members) {}

  bool has_arrived(int member) const { return operands_[member].has_value(); }
  /// Returns whether that was the last member.
  bool record_arrival(int member, Operands operands);

  /// Turns the operands into slices, or returns false if they disagree.
  bool plan();
  bool is_small() const { return slices_.size() <= 1; }
  /// Does slices until none is unclaimed. Returns true to the one caller that finished the last.
  bool work();

  /// Written under the mutex of the `Coordinator`, which also guards the two members after it.
  std::atomic<Stage> stage = Stage::Pending;
  std::condition_variable advanced;
  int blocked_ranks = 0;

 private:
  struct Slice {
    size_t transfer;
    int64_t begin;
    int64_t end;
  };

  std::vector<std::optional<Operands>> operands_;
  int missing_;
  std::vector<Transfer> transfers_;
  std::vector<Slice> slices_;
  std::atomic<size_t> claimed_ = 0;
  std::atomic<size_t> finished_ = 0;
};

}  // namespace rankwise
