#include <fmt/format.h>

#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "checker/explain/explain.h"
#include "checker/trace/listeners.h"
#include "engine/comm/rank.h"
#include "engine/comm/threads/thread_backend.h"

namespace rankwise {
namespace {

using collective_log::Call;
using collective_log::Ending;
using collective_log::TracedCall;
using collective_log::Writer;

/// Thread ranks always log to memory, for this much holds their last few thousand calls.
constexpr uint64_t kVolumeBytes = 1 << 17;

std::string explanation_of(const std::vector<std::shared_ptr<Writer>>& logs) {
  std::vector<std::string_view> bytes(logs.size());
  std::ranges::transform(logs, bytes.begin(), &Writer::bytes);
  const auto explanation = explain(collective_log::read_memory(bytes));
  if (!explanation.fault) return "";
  explanation.logs->notes.clear();
  std::string text = "\n" + render_text(explanation);
  text.pop_back();
  return text;
}

class ThreadWorld : public LaunchedWorld {
 public:
  ThreadWorld(int rank, int size, const LaunchOptions& options,
              std::shared_ptr<Coordinator> coordinator)
      : LaunchedWorld({rank, size, rank, size}, options), coordinator_(std::move(coordinator)) {}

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
  std::vector<std::shared_ptr<Writer>> logs(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    logs[rank] = std::make_shared<Writer>(
        Writer::Options{.rank = rank, .world = ranks, .volume_bytes = kVolumeBytes});
  }
  std::string result;
  const auto run_rank = [&](int rank) {
    collective_log::listen_by_thread();
    const collective_log::Subscription logging(
        [&log = logs[rank]](const Call& call, TracedCall& traced_call) {
          traced_call.enter(log, call);
        });
    Outcome outcome = ThreadWorld(rank, ranks, options, coordinator).run(body);
    logs[rank]->set_ending(outcome.failure ? Ending::Raised : Ending::Finished);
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
  if (failure && failure->in_transport) failure->message += explanation_of(logs);
  return {std::move(result), failure};
}

}  // namespace rankwise
