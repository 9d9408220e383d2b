#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "engine/comm/outcome.h"
#include "engine/comm/threads/collective.h"
#include "rankwise/launch.h"

namespace rankwise {

/// All that the thread ranks of one launch share. It pairs their calls, and it knows who is
/// blocked, so it sees a deadlock at once. For that, a rank must wait on one thread at a time.
class Coordinator {
 public:
  /// Calls are paired in order within a lane: a group's collectives, or one way of one tag.
  struct Lane {
    int group;
    int sender = -1;
    int receiver = -1;
    int tag = 0;
    auto operator<=>(const Lane&) const = default;
  };

  /// Waiters spin briefly before they sleep if `spin`, which needs a core for each rank.
  Coordinator(int ranks, bool spin) : running_(ranks), spin_(spin) {}

  /// The number that all members get for their next group of this name.
  int open_group(const std::string& name, const std::vector<int>& members, int rank);

  std::shared_ptr<Collective> post(const Lane& lane, int members, int member, Operands operands);
  /// Helps with the collective until it is done. Throws PeerError once it never can be.
  void wait(Collective& collective, Seconds timeout);

  /// A rank's body has returned or thrown. The first failure stops all ranks.
  void leave(const std::optional<Failure>& failure);
  std::optional<Failure> failure() const;

 private:
  using Lock = std::unique_lock<std::mutex>;
  using GroupKey = std::pair<std::string, std::vector<int>>;
  struct GroupsOfName {
    std::vector<int> numbers;
    std::map<int, size_t> opened_by;
  };

  void advance(Collective& collective, Collective::Stage stage);
  void spin_past(const Collective& collective, Collective::Stage stage) const;
  void block_until_ready(Collective& collective, Seconds timeout);
  void stop(const Failure& failure, const Lock& lock);
  void stop_if_deadlocked(const Lock& lock);

  mutable std::mutex mutex_;
  std::map<GroupKey, GroupsOfName> groups_;
  int group_count_ = 0;
  std::map<Lane, std::deque<std::shared_ptr<Collective>>> pending_;
  std::multiset<Collective*> awaited_;
  int running_;
  int blocked_ = 0;
  std::optional<Failure> failure_;
  const bool spin_;
};

}  // namespace rankwise
