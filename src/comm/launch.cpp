#include "rankwise/launch.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <numeric>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/fail.h"
#include "comm/rank.h"
#include "comm/stop_signal.h"

namespace rankwise {
namespace {

constexpr int kMostLocalRanks = 4096;
constexpr Seconds kLongestTimeout{1e6};

void check(const LaunchOptions& options) {
  if (!(options.timeout > Seconds(0) && options.timeout <= kLongestTimeout)) {
    fail("a timeout of {} s is out of range: give more than 0 and at most {:.0f}",
         options.timeout.count(), kLongestTimeout.count());
  }
  if (options.transport == Transport::Nccl || options.device != c10::kCPU) {
    fail("this build of Rankwise has no CUDA: use the CPU, with threads or gloo");
  }
}

Outcome launch_here(int ranks, const LaunchOptions& options, const Body& body) {
  if (ranks < 1 || ranks > kMostLocalRanks) {
    fail("cannot start {} ranks on one host: give 1 to {}", ranks, kMostLocalRanks);
  }
  const bool threads = ranks == 1 || options.transport == Transport::Threads;
  return threads ? launch_threads(ranks, options, body) : launch_processes(ranks, options, body);
}

}  // namespace

Group World::group(const std::string& name, const std::vector<int>& members) {
  std::vector<int> sorted = members;
  std::ranges::sort(sorted);
  if (!std::ranges::binary_search(sorted, rank()) || sorted.front() < 0 ||
      sorted.back() >= size() || std::ranges::adjacent_find(sorted) != sorted.end()) {
    fail("group {} lists [{}]: give different ranks from 0 to {}, among them this one, {}", name,
         fmt::join(members, ", "), size() - 1, rank());
  }
  if (members.size() == 1) return {{}, name, members};
  return {connect(name, members, timeout()), name, members};
}

Group World::everyone(const std::string& name) {
  std::vector<int> members(size());
  std::iota(members.begin(), members.end(), 0);
  return group(name, members);
}

std::string launch(int ranks, const LaunchOptions& options, const Body& body) {
  check(options);
  std::optional<StopSignal> stop_signal;
  if (options.catch_sigterm) stop_signal.emplace();
  // Counted before any rank changes torch's setting, which threads started later inherit.
  core_count();
  const int threads_before = at::get_num_threads();
  Outcome outcome = launch_here(ranks, options, body);
  at::set_num_threads(threads_before);
  if (outcome.failure) throw Error(outcome.failure->message);
  return std::move(outcome.result);
}

}  // namespace rankwise
