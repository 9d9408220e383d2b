#include <fmt/format.h>

#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/rank.h"
#include "comm/thread_backend.h"

namespace rankwise {
namespace {

class ThreadWorld : public SeatedWorld {
 public:
  ThreadWorld(int rank, int size, const LaunchOptions& options,
              std::shared_ptr<Switchboard> switchboard)
      : SeatedWorld({rank, size, rank, size}, options), switchboard_(std::move(switchboard)) {}

  c10::intrusive_ptr<c10d::Backend> connect(const std::string& name,
                                            const std::vector<int>& members,
                                            Seconds timeout) override {
    return thread_backend(switchboard_, switchboard_->open_group(name, members, rank()),
                          local_rank_in(members), static_cast<int>(members.size()), timeout);
  }

 private:
  std::shared_ptr<Switchboard> switchboard_;
};

}  // namespace

Outcome launch_threads(int ranks, const LaunchOptions& options, const Body& body) {
  const auto switchboard = std::make_shared<Switchboard>(ranks, ranks <= core_count());
  std::string result;
  const auto run_rank = [&](int rank) {
    Outcome outcome = ThreadWorld(rank, ranks, options, switchboard).run(body);
    if (rank == 0) result = std::move(outcome.result);
    switchboard->leave(outcome.failure);
  };
  std::vector<std::jthread> threads;
  try {
    for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(run_rank, rank);
  } catch (const std::system_error& error) {
    switchboard->leave(Failure{fmt::format("cannot start thread {} of {}: {}. Use fewer ranks",
                                           threads.size() + 1, ranks, error.what())});
  }
  threads.clear();
  return {std::move(result), switchboard->failure()};
}

}  // namespace rankwise
