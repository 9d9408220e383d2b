#include "engine/comm/processes/process_world.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "engine/comm/cuda.h"
#include "engine/comm/peer_error.h"
#include "engine/comm/processes/gloo_backend.h"

namespace rankwise {

c10::intrusive_ptr<c10d::Backend> ProcessWorld::connect(const std::string& name,
                                                        const std::vector<int>& members,
                                                        Seconds timeout) {
  const std::string list = fmt::format("{}", fmt::join(members, ","));
  const std::string key = fmt::format("{}/{:x}", name, std::hash<std::string>()(list));
  auto& [count, latest] = groups_[key];
  const auto store =
      c10::make_intrusive<c10d::PrefixStore>(fmt::format("{}/{}", key, count++), store_);
  try {
    record_arrival(*store, rank());
    const bool is_complete = wait_for_arrivals(*store, std::ssize(members), timeout);
    if (const auto missing = is_complete ? std::vector<int>() : not_arrived(*store, members);
        !missing.empty()) {
      throw PeerError(fmt::format("timed out after {:g} s: rank{} {} never joined group {}",
                                  timeout.count(), missing.size() == 1 ? "" : "s",
                                  fmt::join(missing, ", "), name));
    }
    const int local_rank = local_rank_in(members);
    const auto limit = std::chrono::ceil<std::chrono::milliseconds>(timeout);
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
