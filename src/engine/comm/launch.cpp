#include "rankwise/launch.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "engine/comm/cuda.h"
#include "engine/comm/rank.h"
#include "engine/comm/stop_signal.h"

namespace rankwise {
namespace {

constexpr int kMostLocalRanks = 4096;
constexpr Seconds kLongestTimeout{1e6};

void check(int ranks, const LaunchOptions& options) {
  if (!(options.timeout > Seconds(0) && options.timeout <= kLongestTimeout)) {
    fail("a timeout of {} s is out of range: give more than 0 and at most {:.0f}",
         options.timeout.count(), kLongestTimeout.count());
  }
  const bool nccl = options.transport == Transport::Nccl;
  constexpr std::array kDevices = {c10::kCPU, c10::kCUDA, c10::kPrivateUse1};
  if (std::ranges::count(kDevices, options.device) == 0) {
    fail("device {} is not supported: use cpu or cuda", c10::DeviceTypeName(options.device, true));
  }
  if (nccl || options.device == c10::kCUDA) require_cuda_build();
  if (ranks > 1 && nccl && options.device != c10::kCUDA)
    fail("the nccl backend needs cuda: give --device cuda, or another backend");
  const bool are_threads =
      options.transport == Transport::Threads && (is_inside_rank() || !current_job());
  if (ranks > 1 && !nccl && !are_threads && options.device != c10::kCPU)
    fail(
        "processes on cuda need the nccl backend: give --backend nccl, or let threads share one "
        "GPU");
}

Outcome start(int ranks, const LaunchOptions& options, const Body& body) {
  if (const auto job = ranks == 1 || is_inside_rank() ? std::nullopt : current_job()) {
    if (job->size != ranks) {
      fail("{} started {} processes, but this run has {} ranks: make them equal", job->launcher,
           job->size, ranks);
    }
    return join_job(*job, options, body);
  }
  if (ranks < 1 || ranks > kMostLocalRanks) {
    fail("cannot start {} ranks on one host: give 1 to {}", ranks, kMostLocalRanks);
  }
  // Once this process has started a GPU it cannot fork, and a later launch may have to.
  const bool can_stay = options.device == c10::kCPU || is_inside_rank();
  const bool threads = (ranks == 1 && can_stay) || options.transport == Transport::Threads;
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
  check(ranks, options);
  std::optional<StopSignal> stop_signal;
  if (options.catch_sigterm) stop_signal.emplace();
  // Counted before any rank changes torch's setting, which threads started later inherit.
  core_count();
  const int threads_before = at::get_num_threads();
  Outcome outcome = start(ranks, options, body);
  at::set_num_threads(threads_before);
  if (const auto& failure = outcome.failure) {
    if (!failure->in_transport || options.trace.empty()) throw Error(failure->message);
    fail("{}\nFor the calls that led to this, run: rankwise explain {}", failure->message,
         printable(options.trace.string()));
  }
  return std::move(outcome.result);
}

}  // namespace rankwise
