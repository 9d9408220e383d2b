#include <fmt/format.h>

#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "checker/trace/listeners.h"
#include "engine/comm/rank.h"
#include "engine/comm/threads/thread_backend.h"
#include "engine/comm/tracing/memory_logs.h"

namespace rankwise {
namespace {

class ThreadWorld : public LaunchedWorld {
 public:
  ThreadWorld(int rank, int size, const LaunchOptions& options,
              std::shared_ptr<Coordinator> coordinator)
      : LaunchedWorld({rank, size, rank, size, true}, options),
        coordinator_(std::move(coordinator)) {}

  c10::intrusive_ptr<c10d::Backend> connect(const std::string& name,
                                            const std::vector<int>& members,
                                            Seconds timeout) override {
    return thread_backend(coordinator_, coordinator_->open_group(name, members, rank()),
                          local_rank_in(members), static_cast<int>(members.size()), timeout);
  }

 private:
  std::shared_ptr<Coordinator> coordinator_;
};

}  // namespace

Outcome launch_threads(int ranks, const LaunchOptions& options, const Body& body) {
  const auto coordinator = std::make_shared<Coordinator>(ranks, ranks <= core_count());
  const MemoryLogs logs(ranks);
  std::string result;
  const auto run_rank = [&](int rank) {
    collective_log::listen_by_thread();
    ThreadWorld world(rank, ranks, options, coordinator);
    Outcome outcome = logs.run(world, body);
    if (rank == 0) result = std::move(outcome.result);
    coordinator->leave(outcome.failure);
  };
  std::vector<std::jthread> threads;
  try {
    for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(run_rank, rank);
  } catch (const std::system_error& error) {
    coordinator->leave(Failure{fmt::format("cannot start thread {} of {}: {}. Use fewer ranks",
                                           threads.size() + 1, ranks, error.what())});
  }
  threads.clear();
  auto failure = coordinator->failure();
  logs.explain(failure);
  return {std::move(result), failure};
}

}  // namespace rankwise
