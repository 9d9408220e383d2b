#include <ATen/Parallel.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <future>
#include <thread>

#include "engine/comm/ranks.h"

namespace rankwise {
namespace {

using namespace std::chrono_literals;

class Launch : public OnEachTransport {};
ON_EACH_TRANSPORT(Launch);

int64_t sum_of_ranks(const Group& group, int64_t mine) {
  const auto sum = at::scalar_tensor(mine, at::kLong);
  group.all_reduce(sum);
  return sum.item<int64_t>();
}

std::string total_rank(World& world) {
  return std::to_string(sum_of_ranks(world.everyone(), world.rank()));
}

bool has_children() { return waitpid(-1, nullptr, WNOHANG) != -1; }

void use_autograd_and_openmp() {
  const auto x = at::ones({256, 256}).requires_grad_();
  x.mm(x).exp2().sum().backward();
  require(x.grad().defined());
}

TEST_P(Launch, ReturnsWhatRankZeroReturnedTimeAfterTime) {
  const int threads = at::get_num_threads();
  for (int round = 0; round < 3; ++round) {
    use_autograd_and_openmp();
    const auto result = launch(3, {.transport = GetParam()}, [](World& world) {
      at::set_num_threads(2);
      use_autograd_and_openmp();
      return total_rank(world) + std::string(1 << 20, static_cast<char>('a' + world.rank()));
    });
    EXPECT_TRUE(result == "3" + std::string(1 << 20, 'a'));
  }
  EXPECT_EQ(at::get_num_threads(), threads);
  EXPECT_FALSE(has_children());
}

TEST_P(Launch, SharesOutTheCores) {
  const auto threads = [](World&) { return std::to_string(at::get_num_threads()); };
  const int cores = at::get_num_threads();
  EXPECT_EQ(launch(1, {.transport = GetParam()}, threads), std::to_string(cores));
  EXPECT_EQ(launch(2, {.transport = GetParam()}, threads), std::to_string(std::max(1, cores / 2)));
}

TEST_P(Launch, KeepsGroupsOfOneNameApart) {
  const auto body = [](World& world) {
    const int first = world.rank() / 2 * 2;
    const Group older = world.group("pair", {first, first + 1});
    const Group newer = world.group("pair", {first, first + 1});
    const auto tensor = at::ones({1});
    Pending pending;
    if (world.rank() == first) pending = older.start_all_reduce(tensor);
    require(sum_of_ranks(newer, world.rank()) == 2 * first + 1);
    if (world.rank() != first) pending = older.start_all_reduce(tensor);
    pending.wait();
    require(tensor.item<float>() == 2);
  };
  EXPECT_EQ(run(4, body), "no error");
}

TEST_P(Launch, NestsInsideARank) {
  const auto body = [](World& world) {
    require(launch(1, {.transport = GetParam()}, total_rank) == "0");
    require(launch(3, {}, total_rank) == "3");
    require(total_rank(world) == "1");
  };
  EXPECT_EQ(run(2, body), "no error");
}

TEST_P(Launch, ShowsTheFirstErrorWithItsRank) {
  const auto body = [](World& world) {
    const Group group = world.everyone();
    if (world.rank() == 2) throw std::runtime_error("out of luck");
    group.barrier();
  };
  EXPECT_EQ(run(3, body), "rank 2: out of luck");
  EXPECT_FALSE(has_children());
}

TEST_P(Launch, TimesOutOnASlowPeer) {
  const auto body = [](World& world) {
    const Group group(world.connect("world", {0, 1}, world.timeout()), "world", {0, 1});
    if (world.rank() == 1) std::this_thread::sleep_for(GetParam() == Transport::Gloo ? 60s : 2s);
    group.barrier();
  };
  const auto error = run_ranks(2, {.transport = GetParam(), .timeout = 1s}, body);
  EXPECT_CONTAINS(error, "imed out");
}

TEST_P(Launch, TurnsSigtermIntoAFlagOnRequest) {
  const pid_t launcher = getpid();
  for (const bool to_launcher : {true, false}) {
    const auto body = [&](World& world) {
      require(!stop_requested());
      world.everyone().barrier();
      if (world.rank() == 1) kill(to_launcher ? launcher : getpid(), SIGTERM);
      while (!stop_requested()) std::this_thread::sleep_for(1ms);
    };
    EXPECT_EQ(run_ranks(2, {.transport = GetParam(), .catch_sigterm = true}, body), "no error");
  }
}

TEST(ThreadLaunch, TwoRunAtOnce) {
  auto other = std::async(std::launch::async, [] { return launch(4, {}, total_rank); });
  EXPECT_EQ(launch(3, {}, total_rank), "3");
  EXPECT_EQ(other.get(), "6");
}

TEST(ThreadLaunch, Runs512Ranks) { EXPECT_EQ(launch(512, {}, total_rank), "130816"); }

TEST(ThreadLaunch, RefusesImpossibleOptions) {
  EXPECT_CONTAINS(run_ranks(0, {}, [](World&) {}), "cannot start 0 ranks");
  EXPECT_CONTAINS(run_ranks(2, {.timeout = 0s}, [](World&) {}), "timeout of 0 s");
}

TEST(ProcessLaunch, NamesARankThatDies) {
  const auto ending_by = [](const std::function<void()>& end) {
    return run_ranks(3, {.transport = Transport::Gloo}, [&](World& world) {
      const Group group = world.everyone();
      group.barrier();
      if (world.rank() == 1) end();
      group.barrier();
    });
  };
  EXPECT_CONTAINS(ending_by([] { raise(SIGKILL); }), "rank 1 was killed by signal 9");
  EXPECT_CONTAINS(ending_by([] { _exit(0); }), "rank 1 exited early");
  EXPECT_FALSE(has_children());
}

TEST(ProcessLaunch, NamesTheRankThatAnAbortedOneWaitedFor) {
  const auto body = [](World& world) {
    const Group group = world.everyone();
    if (world.rank() == 1) std::this_thread::sleep_for(60s);
    const Pending queued = group.start_all_reduce(at::ones({1}));
    raise(SIGKILL);  // as NCCL's watchdog ends it
  };
  EXPECT_CONTAINS(run_ranks(2, {.transport = Transport::Gloo}, body), "fault: absent (rank 1)");
}

TEST(ProcessLaunch, NamesARankThatNeverJoinsAGroup) {
  const auto body = [](World& world) {
    if (world.rank() == 0) world.everyone();
  };
  EXPECT_CONTAINS(run_ranks(2, {.transport = Transport::Gloo, .timeout = 1s}, body),
                  "rank 1 never joined group world");
}

TEST(ProcessLaunch, LeavesNoRankBehindWhenTheLauncherIsInterrupted) {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  if (fork() == 0) {
    signal(SIGINT, SIG_DFL);
    run_ranks(2, {.transport = Transport::Gloo}, [](World& world) {
      world.everyone().barrier();
      if (world.rank() == 0) kill(getppid(), SIGINT);
      std::this_thread::sleep_for(60s);
      _exit(0);
    });
    _exit(0);
  }
  std::multiset<int> signals;
  for (int status = 0; wait(&status) > 0;) signals.insert(WTERMSIG(status));
  prctl(PR_SET_CHILD_SUBREAPER, 0);
  EXPECT_EQ(signals, (std::multiset{SIGINT, SIGKILL, SIGKILL}));
}

}  // namespace
}  // namespace rankwise
