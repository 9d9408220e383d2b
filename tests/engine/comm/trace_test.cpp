#include "rankwise/trace.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "checker/explain/explain.h"
#include "engine/comm/ranks.h"

namespace rankwise {
namespace {

using collective_log::explain_folder;

/// With a timeout that would outlast any test run.
std::string on_threads(int ranks, const std::function<void(World&)>& body) {
  return run_ranks(ranks, {.timeout = Seconds(1e5)}, body);
}

TEST(ThreadRanks, CheckEveryArgumentAgainstTheirPeers) {
  const auto error_when = [](const std::function<void(const Group&, bool odd)>& call) {
    return on_threads(3, [&](World& world) { call(world.everyone(), world.rank() == 1); });
  };
  const auto ones = [] { return at::ones({2, 3}); };
  EXPECT_CONTAINS(error_when([&](auto& g, bool odd) { odd ? g.barrier() : g.all_reduce(ones()); }),
                  "mismatch of op (rank 1)");
  EXPECT_CONTAINS(error_when([&](auto& g, bool odd) { g.all_reduce(odd ? ones().t() : ones()); }),
                  "ranks 0, 2 passed shape [2, 3], but rank 1 passed shape [3, 2]");
  EXPECT_CONTAINS(
      error_when([&](auto& g, bool odd) { g.all_gather(odd ? ones().to(at::kInt) : ones()); }),
      "mismatch of dtype (rank 1)");
  EXPECT_CONTAINS(error_when([&](auto& g, bool odd) {
                    g.all_reduce(ones(), odd ? Reduction::Max : Reduction::Sum);
                  }),
                  "mismatch of reduce_op (rank 1)");
  EXPECT_CONTAINS(error_when([&](auto& g, bool odd) { g.gather(ones(), odd ? 2 : 0); }),
                  "mismatch of root (rank 1)");
  EXPECT_CONTAINS(error_when([&](auto& g, bool odd) {
                    g.all_to_all(at::ones({3}), {1, 1, 1}, {odd ? 2 : 1, 1, 1});
                  }),
                  "rank 0 sends 1 element to rank 1, which expects 2");
}

TEST(ThreadRanks, DrawADeadlockWithoutWaiting) {
  const int line = __LINE__ + 3;
  const auto error = on_threads(3, [](World& world) {
    const Group group = world.everyone();
    group.recv(at::empty({4}), (world.rank() + 1) % 3);
  });
  EXPECT_CONTAINS(error, "cycle (ranks 0-2)");
  EXPECT_CONTAINS(
      error, fmt::format("+-> rank 0  recv(float32 [4], from rank 1) on world at trace_test.cpp:{}",
                         line));
}

TEST(ThreadRanks, NameARankThatFinishedEarlyInALongRun) {
  const auto error = on_threads(2, [](World& world) {
    const Group group = world.everyone();
    for (int call = 0; call < 20'000 + world.rank(); ++call) group.barrier();
  });
  EXPECT_CONTAINS(error, "never answered by rank 0 (finished)");
}

class Tracing : public OnEachTransport {};
ON_EACH_TRANSPORT(Tracing);

TEST_P(Tracing, LogsALaunchAndFindsSwappedTensors) {
  const Scratch folder;
  for (const bool swap : {true, false}) {
    const auto body = [&](World& world) {
      const Group group = world.everyone();
      const auto weights = [&] { group.all_reduce(at::ones({4})); };
      const auto biases = [&] { group.all_reduce(at::ones({4})); };
      swap&& world.rank() == 2 ? (biases(), weights()) : (weights(), biases());
    };
    EXPECT_EQ(run_ranks(3, {.transport = GetParam(), .trace = folder.path()}, body), "no error");
    EXPECT_CONTAINS(render_text(explain_folder(folder.path())),
                    swap ? "swapped (rank 2)" : "ok: no fault in 6 calls of 3 ranks");
  }
}

TEST_P(Tracing, CoversGroupsAndProcessGroupsWithinItsScope) {
  const Scratch folder;
  const auto body = [&](World& world) {
    const Group group = world.everyone();
    const auto theirs = c10::make_intrusive<c10d::ProcessGroup>(world.rank(), 2);
    theirs->setBackend(c10::kCPU, c10d::ProcessGroup::CUSTOM,
                       world.connect("c10d", {0, 1}, world.timeout()));
    theirs->setDefaultBackend(c10d::ProcessGroup::CUSTOM);
    std::vector tensors = {at::ones({2})};
    group.barrier();
    for (int scope = 0; scope < 2; ++scope) {
      const Trace trace(folder.path(), world.rank(), world.size());
      group.barrier();
      theirs->allreduce(tensors)->wait();
    }
    group.barrier();
    theirs->allreduce(tensors)->wait();
    require(tensors[0][0].item<float>() == 8);
  };
  EXPECT_EQ(run(2, body), "no error");
  const auto explanation = explain_folder(folder.path());
  EXPECT_EQ(render_text(explanation), "ok: no fault in 8 calls of 2 ranks\n");
  const auto& logs = *explanation.logs;
  EXPECT_CONTAINS(collective_log::where(logs.frames[logs.ranks[0].entries.at(1).frames]),
                  "comm_tests:0x");
}

}  // namespace
}  // namespace rankwise
