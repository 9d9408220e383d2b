// Verifies a small regression model under data, pipeline and tensor parallelism, then trains it.
#include <ATen/CPUGeneratorImpl.h>
#include <rankwise/layers.h>
#include <rankwise/verify.h>
#include <torch/nn/modules/linear.h>

#include <iostream>

namespace rw = rankwise;

// A residual MLP from Rankwise's layers, whose hidden features tensor parallelism splits.
rw::LayerFactory mlp(const std::string& name) {
  return [name](rw::Builder& builder) -> rw::Layer {
    const auto up = rw::expand(builder, name + ".up", 32, {128});
    const auto down = rw::contract(builder, name + ".down", {128}, 32);
    return [=](const rw::Tensors& inputs, const rw::Microbatch& microbatch) {
      const auto output = inputs[0] + down(at::gelu(up(inputs[0], microbatch)), microbatch);
      microbatch.record(name, output);
      return rw::Tensors{output};
    };
  };
}

rw::Batch batch(int64_t step) {
  const auto x = at::randn({64, 8}, at::detail::createCPUGenerator(step));
  return {.tensors = {{"x", x}, {"y", x.sin().sum(1, true)}}};
}

int main() {
  const rw::Model model{
      .inputs = {"x"},
      .layers = {rw::module_layer("in", [] { return torch::nn::Linear(8, 32); }), mlp("a"),
                 mlp("b"), rw::module_layer("out", [] { return torch::nn::Linear(32, 1); })},
      .loss = [](const rw::Tensors& outputs, const rw::Microbatch& microbatch) {
        return (outputs[0] - microbatch.input("y")).square().sum();
      }};
  const rw::EngineOptions options{.layout = rw::Layout::parse("dp=2,pp=2,tp=2"),
                                  .optimizer = {.lr = 3e-3}};

  const rw::Report report = rw::verify(model, batch, {.engine = options});
  std::cout << rw::describe(report);
  if (report.verdict != rw::Verdict::Equal) return 1;

  std::cout << rw::launch(options.layout.ranks(), {}, [&](rw::World& world) {
    rw::Engine engine(world, model, options);
    const double before = engine.evaluate(batch(0));
    while (engine.steps() < 200) {
      engine.zero_grad();
      engine.forward_backward(batch(engine.steps() + 1));
      engine.step();
    }
    return c10::str("held-out loss ", before, " -> ", engine.evaluate(batch(0)), "\n");
  });
}
