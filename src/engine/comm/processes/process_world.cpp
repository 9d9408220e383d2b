#include "engine/comm/processes/process_world.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "engine/comm/cuda.h"
#include "engine/comm/peer_error.h"
#include "engine/comm/processes/gloo_backend.h"

namespace rankwise {
namespace {

using Clock = std::chrono::steady_clock;

std::chrono::milliseconds in_milliseconds(Seconds timeout) {
  return std::chrono::ceil<std::chrono::milliseconds>(timeout);
}

/// Waits for all members, because a backend's own timeout would not say who is missing.
void wait_for_members(c10d::Store& store, const std::string& name, const std::vector<int>& members,
                      int rank, Seconds timeout) {
  const auto key = [](int member) { return fmt::format("present/{}", member); };
  store.add(key(rank), 1);
  store.add("present", 1);
  const auto deadline = Clock::now() + timeout;
  for (Seconds pause{1e-4}; store.add("present", 0) < std::ssize(members);
       pause = std::min(pause * 2, Seconds(0.02))) {
    std::this_thread::sleep_for(pause);
    if (Clock::now() < deadline) continue;
    std::vector<int> missing = members;
    std::erase_if(missing, [&](int member) { return store.check({key(member)}); });
    if (missing.empty()) return;
    throw PeerError(fmt::format("timed out after {:g} s: rank{} {} never joined group {}",
                                timeout.count(), missing.size() == 1 ? "" : "s",
                                fmt::join(missing, ", "), name));
  }
}

}  // namespace

StorePtr open_store(const std::string& host, int port, Socket listener, Seconds timeout) {
  c10d::TCPStoreOptions options{.port = static_cast<uint16_t>(port),
                                .isServer = listener.is_open(),
                                .waitWorkers = false,
                                .timeout = in_milliseconds(timeout)};
  if (listener.is_open()) options.masterListenFd = listener.release();
  return c10::make_intrusive<c10d::TCPStore>(host, options);
}

c10::intrusive_ptr<c10d::Backend> ProcessWorld::connect(const std::string& name,
                                                        const std::vector<int>& members,
                                                        Seconds timeout) {
  const std::string list = fmt::format("{}", fmt::join(members, ","));
  const std::string key = fmt::format("{}/{:x}", name, std::hash<std::string>()(list));
  auto& [count, latest] = groups_[key];
  const auto store =
      c10::make_intrusive<c10d::PrefixStore>(fmt::format("{}/{}", key, count++), store_);
  try {
    wait_for_members(*store, name, members, rank(), timeout);
    const int local_rank = local_rank_in(members);
    const auto limit = in_milliseconds(timeout);
    latest =
        options().transport == Transport::Nccl
            ? nccl_backend(store, local_rank, members, device(), limit)
            : gloo_backend(store, local_rank, static_cast<int>(members.size()), address_, limit);
  } catch (const c10::Error& error) {
    throw PeerError(fmt::format("cannot form group {}: {}", name, error.msg()));
  }
  return latest;
}

}  // namespace rankwise
