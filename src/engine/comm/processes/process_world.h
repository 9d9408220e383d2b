#pragma once

#include <map>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "engine/comm/processes/store.h"
#include "engine/comm/rank.h"

namespace rankwise {

/// A rank that is a process, whose groups find each other through a store.
class ProcessWorld : public LaunchedWorld {
 public:
  /// `address` is as for `gloo_backend`.
  ProcessWorld(RankInfo info, const LaunchOptions& options, StorePtr store, std::string address)
      : LaunchedWorld(info, options), store_(std::move(store)), address_(std::move(address)) {}

  c10::intrusive_ptr<c10d::Backend> connect(const std::string& name,
                                            const std::vector<int>& members,
                                            Seconds timeout) override;

 private:
  /// The latest backend of a name outlives its group. Closing it would fail a peer's last call,
  /// and hide this rank's own error behind that one.
  struct GroupsOfName {
    int count = 0;
    c10::intrusive_ptr<c10d::Backend> latest;
  };

  StorePtr store_;
  std::string address_;
  std::map<std::string, GroupsOfName> groups_;
};

}  // namespace rankwise
