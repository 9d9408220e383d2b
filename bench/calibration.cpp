// How much of its allowance an honest run of the engine uses, over seeds, layouts and dtypes.
// usage: bench_calibration RUNS
#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>

#include "engine/models/language_model.h"
#include "rankwise/verify.h"

namespace rankwise {
namespace {

struct Case {
  std::string name;
  Model model;
  std::function<Batch(const at::Generator&)> draw;
};

Case transformer(const std::string& type) {
  const Config config({{"model_type", type},
                       {"num_hidden_layers", 2},
                       {"hidden_size", 32},
                       {"num_attention_heads", 4},
                       {"num_key_value_heads", 2},
                       {"intermediate_size", 48},
                       {"vocab_size", 61},
                       {"num_local_experts", 4},
                       {"initializer_range", 0.1}},
                      type);
  return {type, language_model(config).model, [](const at::Generator& generator) {
            const auto ids = [&] { return at::randint(61, {5, 8}, generator, at::kLong); };
            return Batch{{{"tokens", ids()}, {"labels", ids()}}, 8, 40};
          }};
}

/// The hardest case: tensors of one to six elements, whose noise is a poor estimate.
Case regression() {
  Model model{.inputs = {"x"}, .loss = [](const Tensors& outputs, const Microbatch& microbatch) {
                return (outputs[0] - microbatch.local_input("y")).square().sum();
              }};
  for (const int64_t width : {4, 1}) {
    model.layers.emplace_back([width](Builder& builder) -> Layer {
      const auto up = expand(builder, fmt::format("up{}", width), 4, {6}, {.init_std = 0.5});
      const auto down =
          contract(builder, fmt::format("down{}", width), {6}, width, {.init_std = 0.5});
      return [=](const Tensors& inputs, const Microbatch& m) {
        return Tensors{down(up(inputs[0], m).tanh(), m)};
      };
    });
  }
  return {
      "tiny MLP", model, [](const at::Generator& generator) {
        return Batch{{{"x", at::randn({8, 4}, generator)}, {"y", at::randn({8, 1}, generator)}}};
      }};
}

void calibrate(const Case& subject, const std::string& word, at::ScalarType dtype, int runs) {
  const std::array layouts = {"dp=2,pp=2,tp=2", "dp=3,microbatches=2,zero=1", "tp=2,sp=1",
                              "pp=2,tp=4,mode=2d", "tp=8,mode=3d"};
  std::array<int, 3> verdicts{};
  Measurement worst{.allowed = 1};
  std::vector<double> sensitivities;
  for (int seed = 0; seed < runs; ++seed) {
    const EngineOptions options{.layout = Layout::parse(layouts[seed % layouts.size()]),
                                .dtype = dtype,
                                .seed = static_cast<uint64_t>(seed),
                                .loss_scaling = {.initial = 256}};
    const auto batches = [&](int64_t step) {
      return subject.draw(at::detail::createCPUGenerator(seed * 8 + step));
    };
    const Report report = verify(subject.model, batches, {.engine = options});
    ++verdicts.at(static_cast<int>(report.verdict));
    sensitivities.push_back(report.sensitivity);
    for (const Measurement& m : report.measurements) {
      if (m.allowed > 0 && m.error / m.allowed > worst.error / worst.allowed) worst = m;
    }
  }
  std::ranges::sort(sensitivities);
  fmt::print("{:<9} {:<5} {:>5} {:>12} {:>12} {:>11.1e} {:>9.2f}  {}\n", subject.name, word,
             verdicts[0], verdicts[1], verdicts[2], sensitivities[runs / 2],
             worst.error / worst.allowed, worst.name);
}

}  // namespace
}  // namespace rankwise

int main(int argc, char** argv) {
  using namespace rankwise;
  const int runs = argc > 1 ? std::stoi(argv[1]) : 25;
  fmt::print("model     dtype equal false alarms inconclusive sensitivity most used  by\n");
  for (const Case& subject :
       {regression(), transformer("gpt2"), transformer("llama"), transformer("mixtral")}) {
    calibrate(subject, "fp64", at::kDouble, runs);
    calibrate(subject, "fp32", at::kFloat, runs);
    calibrate(subject, "bf16", at::kBFloat16, runs);
    calibrate(subject, "fp16", at::kHalf, runs);
  }
}
