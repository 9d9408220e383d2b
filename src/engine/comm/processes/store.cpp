#include "engine/comm/processes/store.h"

#include <fmt/format.h>

#include <thread>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace rankwise {
namespace {

using Clock = std::chrono::steady_clock;

constexpr const char* kCount = "arrived";

std::string key_of(int rank) { return fmt::format("arrived/{}", rank); }

}  // namespace

StorePtr open_store(const std::string& host, int port, Socket listener, Seconds timeout) {
  c10d::TCPStoreOptions options{.port = static_cast<uint16_t>(port),
                                .isServer = listener.is_open(),
                                .waitWorkers = false,
                                .timeout = std::chrono::ceil<std::chrono::milliseconds>(timeout)};
  if (listener.is_open()) options.masterListenFd = listener.release();
  return c10::make_intrusive<c10d::TCPStore>(host, options);
}

bool record_arrival(c10d::Store& store, int rank) {
  if (store.add(key_of(rank), 1) > 1) return false;
  store.add(kCount, 1);
  return true;
}

bool wait_for_arrivals(c10d::Store& store, int64_t count, Seconds timeout) {
  const auto deadline = Clock::now() + timeout;
  for (Seconds pause{1e-4}; store.add(kCount, 0) < count;
       pause = std::min(pause * 2, Seconds(0.02))) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(pause);
  }
  return true;
}

std::vector<int> not_arrived(c10d::Store& store, std::vector<int> ranks) {
  std::erase_if(ranks, [&](int rank) { return store.check({key_of(rank)}); });
  return ranks;
}

}  // namespace rankwise
