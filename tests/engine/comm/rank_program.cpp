// rank_program job RANKS TIMEOUT [die|throw|stop RANK]  joins its launcher's job, twice
// rank_program job RANKS TIMEOUT once RANK FILE         fails if it can remove the file
// rank_program peer STORE_FILE                          is rank 1 beside a Python rank 0

#include <fmt/format.h>

#include <csignal>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include "engine/comm/processes/gloo_backend.h"
#include "rankwise/launch.h"

namespace rankwise {
namespace {

using Words = std::vector<std::string>;

float sum_over(const Group& group, int value) {
  const auto sum = at::full({1}, static_cast<float>(value));
  group.all_reduce(sum);
  return sum.item<float>();
}

std::string take_part(World& world, const std::string& mishap, int victim) {
  const Group everyone = world.everyone();
  everyone.barrier();
  if (world.rank() == victim) {
    if (mishap == "throw") throw std::runtime_error("out of luck");
    raise(mishap == "die" ? SIGKILL : SIGTERM);
  }
  // The last rank is busy, and would not notice a failure by itself.
  if (mishap == "die" && world.rank() == world.size() - 1) {
    std::this_thread::sleep_for(Seconds(100));
  }
  const auto alone = launch(1, {}, [](World& inner) { return std::to_string(inner.size()); });
  const float stops = sum_over(everyone, stop_requested() ? 1 : 0);
  return fmt::format("rank {}: sum {}, stops {}, alone {}", world.rank(),
                     sum_over(everyone, world.rank()), stops, alone);
}

void run_job(const Words& words) {
  const LaunchOptions options{.timeout = Seconds(std::stod(words.at(3))),
                              .catch_sigterm = words.size() > 4 && words[4] == "stop"};
  for (int round = 0; round < 2; ++round) {
    const auto result = launch(std::stoi(words.at(2)), options, [&](World& world) {
      if (words.size() > 6) {
        const bool fails = world.rank() == std::stoi(words[5]) && std::filesystem::remove(words[6]);
        return take_part(world, "throw", fails ? world.rank() : -1);
      }
      return words.size() > 5 ? take_part(world, words[4], std::stoi(words[5]))
                              : take_part(world, "", -1);
    });
    fmt::print("{}\n", result);
  }
}

void run_peer(const Words& words) {
  const auto store = c10::make_intrusive<c10d::FileStore>(words.at(2), 2);
  const Group group(gloo_backend(store, 1, 2, "127.0.0.1", std::chrono::seconds(60)), "pair",
                    {0, 1});
  const auto tensor = at::arange(1000, at::kDouble);
  group.all_reduce(tensor);
  group.broadcast(tensor, 0);
  group.send(tensor * 2, 0, 5);
  group.barrier();
}

}  // namespace
}  // namespace rankwise

int main(int argc, char** argv) {
  try {
    const rankwise::Words words(argv, argv + argc);
    (words.at(1) == "peer" ? rankwise::run_peer : rankwise::run_job)(words);
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "rankwise: {}\n", error.what());
    return 2;
  }
}
