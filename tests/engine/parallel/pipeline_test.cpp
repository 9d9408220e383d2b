#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <mutex>

#include "support/scratch.h"
#include "support/tiny_models.h"

namespace rankwise {
namespace {

struct Results {
  double loss = 0;
  at::Tensor outputs;
  Tensors gradients;
};

/// 32 bias-free 8x8 layers with a summed squared error.
class DeepMlp : public testing::Test {
 protected:
  DeepMlp() {
    const auto generator = at::detail::createCPUGenerator(5);
    // Orthogonal weights keep the outputs as large as the inputs, so zeros would not pass.
    weights_ = std::get<0>(at::linalg_qr(at::randn({32, 8, 8}, generator)));
    batch_ = {
        .tensors = {{"x", at::randn({16, 8}, generator)}, {"y", at::randn({16, 8}, generator)}},
        .loss_terms = 1};
    model_.inputs = {"x"};
    model_.weights = [this](const std::string& name) { return weights_[std::stoi(name)]; };
    model_.loss = [](const Tensors& outputs, const Microbatch& m) {
      return (outputs[0] - m.input("y")).square().sum();
    };
    for (int i = 0; i < 32; ++i) {
      model_.layers.emplace_back([i](Builder& builder) -> Layer {
        const auto linear = expand(builder, std::to_string(i), 8, {8}, {.bias = false});
        return [=](const Tensors& inputs, const Microbatch& m) {
          return Tensors{linear(inputs[0], m)};
        };
      });
    }
  }

  Results by_autograd() const {
    const auto weights = weights_.to(at::kDouble).requires_grad_();
    auto x = batch_.tensors.at("x").to(at::kDouble);
    for (int i = 0; i < 32; ++i) x = at::linear(x, weights[i]);
    const auto loss = (x - batch_.tensors.at("y")).square().sum();
    loss.backward();
    return {loss.item<double>(), x.detach(), weights.grad().unbind()};
  }

  Results by_engine(const Layout& layout) const {
    Results results{.gradients = Tensors(32)};
    Tensors outputs(layout.microbatch_count());
    EngineOptions options{.layout = layout};
    options.hooks.on_outputs = [&](const Microbatch& m, const Tensors& out, const at::Tensor&) {
      outputs[m.index()] = out[0].detach();
    };
    on_engines(model_, options, [&](Engine& engine, World& world) {
      const double loss = engine.forward_backward(batch_);
      for (const LocalParameter& p : engine.parameters()) {
        results.gradients[std::stoi(p.name)] = p.gradient;
      }
      if (world.rank() == 0) results.loss = loss;
    });
    results.outputs = at::cat(outputs);
    return results;
  }

  at::Tensor weights_;
  Batch batch_;
  Model model_;
};

double relative_error(const at::Tensor& value, const at::Tensor& expected) {
  return ((value - expected).norm() / expected.norm()).item<double>();
}

TEST_F(DeepMlp, EightStagesMatchTheSerialRunAndRepeatExactly) {
  const Results serial = by_autograd();
  for (const int microbatches : {4, 8, 16}) {
    for (const int chunks : {1, 2, 4}) {
      for (const bool overlap : {false, true}) {
        const Layout layout{
            .pp = 8, .microbatches = microbatches, .chunks = chunks, .overlap = overlap};
        SCOPED_TRACE(layout.text());
        if (microbatches == 4 && chunks > 1) {
          EXPECT_CONTAINS(error_of([&] { by_engine(layout); }),
                          "microbatches=4 must be a multiple of the pp=8");
          continue;
        }
        const Results first = by_engine(layout);
        EXPECT_NEAR(first.loss / serial.loss, 1, 1e-6);
        EXPECT_LT(relative_error(first.outputs, serial.outputs), 2e-6);
        EXPECT_LT(relative_error(at::stack(first.gradients), at::stack(serial.gradients)), 2e-6);
        for (int repeat = 1; repeat < 10; ++repeat) {
          const Results again = by_engine(layout);
          EXPECT_EQ(again.loss, first.loss);
          EXPECT_TRUE(again.outputs.equal(first.outputs) &&
                      at::stack(again.gradients).equal(at::stack(first.gradients)));
        }
      }
    }
  }
}

TEST_F(DeepMlp, EvaluationRunsForwardOnly) {
  const double loss = by_autograd().loss;
  on_engines(model_, {.layout = {.pp = 4, .microbatches = 8, .chunks = 2}},
             [&](Engine& engine, World&) {
               EXPECT_NEAR(engine.evaluate(batch_) / loss, 1, 1e-6);
               for (const LocalParameter& p : engine.parameters()) {
                 EXPECT_FALSE(p.gradient.any().item<bool>());
               }
             });
}

TEST_F(DeepMlp, HooksRunAroundEachPass) {
  std::string heard;
  const auto say = [&](const char* word) {
    return [&heard, word](const Microbatch& m) { heard += fmt::format("{}{} ", word, m.index()); };
  };
  const Hooks hooks{say("f"), say("F"), say("l"), say("L"), say("b"), say("B")};
  on_engines(model_, {.layout = {.microbatches = 2}, .hooks = hooks},
             [&](Engine& engine, World&) { engine.forward_backward(batch_); });
  EXPECT_EQ(heard, "f0 F0 l0 L0 b0 B0 f1 F1 l1 L1 b1 B1 ");
}

TEST_F(DeepMlp, GivenShapesAreUsedAndHeldTo) {
  const Results exchanged = by_engine({.pp = 2});
  model_.boundary = [](const Microbatch& m) {
    return std::vector<Shape>{{m.input("x").size(0), 8}};
  };
  EXPECT_TRUE(by_engine({.pp = 2}).outputs.equal(exchanged.outputs));
  model_.boundary = [](const Microbatch&) { return std::vector<Shape>{{8, 7}}; };
  EXPECT_CONTAINS(error_of([&] { by_engine({.pp = 2}); }), "Model::boundary gives [[8, 7]]");
}

TEST(Pipeline, ABoundaryCarriesSeveralTensorsWhoseShapesChange) {
  // Each microbatch is padded to its own longest example, and an integer tensor rides along.
  Model model{.inputs = {"x"}};
  model.stem = [](Builder&) -> Layer {
    return [](const Tensors& in, const Microbatch& m) {
      const auto lengths = m.input("length");
      return Tensors{in[0], in[0].narrow(1, 0, lengths.max().item<int64_t>()), lengths};
    };
  };
  for (const char* name : {"a", "b", "c", "d"}) {
    model.layers.emplace_back([name](Builder& builder) -> Layer {
      const auto up = expand(builder, fmt::format("{}.up", name), 4, {6}, {.init_std = 0.5});
      const auto down = contract(builder, fmt::format("{}.down", name), {6}, 4, {.init_std = 0.5});
      return [=](const Tensors& in, const Microbatch& m) {
        const auto x = down(up(in[0], m).tanh(), m);
        return Tensors{x, in[1] * x.narrow(1, 0, 1).cos(), in[2]};
      };
    });
  }
  model.loss = [](const Tensors& out, const Microbatch&) {
    return (out[1] * (at::arange(out[1].size(1)) < out[2].unsqueeze(1))).square().sum();
  };
  const Batches batches = [](int64_t step) {
    return Batch{{{"x", at::randn({8, 4}, at::detail::createCPUGenerator(step))},
                  {"length", at::tensor({1, 1, 4, 2, 2, 2, 3, 1})}}};
  };
  for (const char* layout : {"pp=4,overlap=1", "pp=2,tp=3,chunks=2,microbatches=4,scatter=1"}) {
    EXPECT_EQUAL_VERDICT(verify(model, batches, {.engine = {.layout = Layout::parse(layout)}}));
  }
}

}  // namespace
}  // namespace rankwise
