#pragma once

#include <string>

#include "common/launcher/job.h"
#include "engine/comm/processes/store.h"

namespace rankwise {

/// This process's connection to the store of a job that a launcher has started.
struct Rendezvous {
  Rendezvous(const Job& job, Seconds timeout);

  /// Waits in `launch_store` for all ranks, and returns the address at which they reach this one.
  /// Throws, naming them, if some do not come.
  std::string join(c10d::Store& launch_store, const Job& job, Seconds timeout) const;

  /// Tells the ranks that have come so far which attempt this is.
  void admit() const;

  StorePtr store;
  /// Tells this job's keys from those that its earlier attempts left in a launcher's store.
  std::string attempt;
  /// What to listen on: loopback if the job is on one host, else every interface.
  std::string interface;
  /// The numeric addresses of the two ends of the connection.
  std::string own_address;
  std::string store_address;
};

}  // namespace rankwise
