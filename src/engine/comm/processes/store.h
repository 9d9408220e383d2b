#pragma once

#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "engine/comm/processes/socket.h"

namespace rankwise {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

/// Connects to a key-value store, which this process also serves if `listener` is open.
StorePtr open_store(const std::string& host, int port, Socket listener, Seconds timeout);

/// Tells the store that `rank` is here. Returns false if some process already has.
bool record_arrival(c10d::Store& store, int rank);

/// Whether `count` ranks arrive in time.
bool wait_for_arrivals(c10d::Store& store, int64_t count, Seconds timeout);

/// Those of `ranks` that are missing, which the store's own timeout would not say.
std::vector<int> not_arrived(c10d::Store& store, std::vector<int> ranks);

}  // namespace rankwise
