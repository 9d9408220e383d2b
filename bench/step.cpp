// Trains on random tokens as Gloo processes, and prints a line of JSON: the median seconds of a
// step and of its parts, and the greatest memory of any rank.
// Usage: bench_step CONFIG_JSON LAYOUT BATCH SEQ_LEN STEPS REDUCE_IN_BACKWARD
#include <ATen/ATen.h>
#include <fmt/format.h>

#include <chrono>
#include <fstream>

#include "engine/models/language_model.h"
#include "engine/train/tensor_memory.h"
#include "rankwise/engine.h"

namespace rankwise {
namespace {

using Clock = std::chrono::steady_clock;

double peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  double kilobytes = 0;
  status >> kilobytes;
  return 1024 * kilobytes;
}

std::string measure(World& world, const LanguageModel& model, EngineOptions options,
                    const at::Tensor& tokens, int64_t steps) {
  Seconds backward{};
  Clock::time_point began;
  options.hooks.before_backward = [&](const Microbatch&) { began = Clock::now(); };
  options.hooks.after_backward = [&](const Microbatch&) { backward += Clock::now() - began; };
  Engine engine(world, model.model, options);
  const Batch batch{{{"tokens", tokens}, {"labels", tokens}}, tokens.size(1)};
  Tensors samples;
  for (int64_t step = 0; step <= steps; ++step) {
    const auto start = Clock::now();
    backward = {};
    engine.zero_grad();
    const auto passes =
        static_cast<double>(peak_tensor_memory([&] { engine.forward_backward(batch); }));
    engine.step();
    const Seconds elapsed = Clock::now() - start;
    if (step > 0)
      samples.push_back(
          at::tensor({elapsed.count(), backward.count(), passes, peak_resident_bytes()}));
  }
  const auto medians = std::get<0>(at::stack(samples).median(0));
  world.everyone().all_reduce(medians, Reduction::Max);
  const auto* figures = medians.data_ptr<double>();
  return nlohmann::json{{"step_s", figures[0]},
                        {"backward_s", figures[1]},
                        {"pass_bytes", figures[2]},
                        {"resident_bytes", figures[3]}}
      .dump();
}

}  // namespace
}  // namespace rankwise

int main(int argc, char** argv) {
  using namespace rankwise;
  if (argc != 7) return 2;
  keep_tensor_memory();
  const LanguageModel model = language_model({nlohmann::json::parse(argv[1]), "the config"});
  const EngineOptions options{.layout = Layout::parse(argv[2]),
                              .optimizer = {.clip = 0},
                              .reduce_in_backward = std::stoi(argv[6]) != 0};
  fmt::print(
      "{}\n", launch(options.layout.ranks(), {.transport = Transport::Gloo}, [&](World& world) {
        at::manual_seed(0);
        const auto tokens =
            at::randint(model.vocabulary, {std::stoi(argv[3]), std::stoi(argv[4])}, at::kLong);
        return measure(world, model, options, tokens, std::stoi(argv[5]));
      }));
}
