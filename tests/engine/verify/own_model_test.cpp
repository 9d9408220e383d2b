#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <gtest/gtest.h>
#include <torch/nn/modules/linear.h>

#include "support/scratch.h"
#include "support/tiny_models.h"

namespace rankwise {
namespace {

Batch regression_batch(int64_t step) {
  const auto generator = at::detail::createCPUGenerator(step);
  return {{{"x", at::randn({9, 6}, generator)}, {"y", at::randn({9, 6}, generator)}}};
}

at::Tensor squared_error(const Tensors& outputs, const Microbatch& microbatch) {
  return (outputs[0] - microbatch.local_input("y")).square().sum();
}

/// An ordinary module, with a frozen weight, a buffer, and work in place.
struct Net : torch::nn::Module {
  Net() { frozen->weight.set_requires_grad(false); }
  at::Tensor forward(const at::Tensor& x) { return frozen(first(x.add_(shift)).tanh()); }

  torch::nn::Linear first = register_module("first", torch::nn::Linear(6, 6));
  torch::nn::Linear frozen = register_module("frozen", torch::nn::Linear(6, 6));
  at::Tensor shift = register_buffer("shift", at::randn({6}));
};

Model of_modules(int count) {
  Model model{.inputs = {"x"}, .loss = squared_error};
  for (int i = 0; i < count; ++i) {
    model.layers.push_back(
        module_layer(fmt::format("net{}", i), [] { return std::make_shared<Net>(); }));
  }
  return model;
}

Model of_our_layers() {
  Model model{.inputs = {"x"}, .loss = squared_error};
  for (const std::string name : {"a", "b"}) {
    model.layers.emplace_back([name](Builder& builder) -> Layer {
      const auto norm = layer_norm(builder, name + ".norm", 6);
      const auto up = expand(builder, name + ".up", 6, {11}, {.init_std = 0.5});
      const auto down = contract(builder, name + ".down", {11}, 6, {.init_std = 0.5});
      const auto drop = dropout(name + ".drop", 6, 0.25);
      return [=](const Tensors& inputs, const Microbatch& m) {
        return Tensors{drop(down(up(norm(inputs[0], m), m).tanh(), m), m)};
      };
    });
  }
  return model;
}

Report check(const Model& model, const std::string& layout, EngineOptions options = {}) {
  options.layout = Layout::parse(layout);
  return verify(model, regression_batch, {.engine = options});
}

TEST(OwnModel, OrdinaryModulesRunUnderDataAndPipelineParallelism) {
  EXPECT_EQUAL_VERDICT(check(of_modules(1), "dp=4,zero=1"));
  EXPECT_EQUAL_VERDICT(check(of_modules(4), "dp=2,pp=2,chunks=2,microbatches=4"));
  EXPECT_EQUAL_VERDICT(check(of_modules(2), "pp=2,tp=2,sp=1", {.dtype = at::kBFloat16}));
  EXPECT_CONTAINS(error_of([] { check(of_modules(1), "tp=4,mode=2d"); }), "needs whole rows");
}

TEST(OwnModel, OurLayersRunUnderEveryMode) {
  for (const char* layout :
       {"pp=2,tp=3", "tp=2,sp=1", "pp=2,tp=4,mode=2d", "tp=8,mode=2.5d,depth=2", "tp=8,mode=3d"}) {
    SCOPED_TRACE(layout);
    EXPECT_EQUAL_VERDICT(check(of_our_layers(), layout));
  }
}

TEST(OwnModel, BothKindsRunShardedRecomputedAndWithWeightPasses) {
  for (const char* layout : {"dp=2,zero=2", "dp=3,zero=3,microbatches=2", "cp=2,recompute=1",
                             "dp=2,pp=2,zero=3,recompute=1,schedule=zero_bubble"}) {
    SCOPED_TRACE(layout);
    EXPECT_EQUAL_VERDICT(check(of_modules(2), layout));
    EXPECT_EQUAL_VERDICT(check(of_our_layers(), layout, {.dtype = at::kBFloat16}));
  }
}

TEST(OwnModel, ALayerMayHandOnAViewOfItsWeight) {
  Model model = of_modules(1);
  model.stem = [](Builder& builder) -> Layer {
    std::shared_ptr<Net> net;
    adopt(builder, "stem", [&] { return net = std::make_shared<Net>(); });
    return [=](const Tensors& in, const Microbatch&) {
      return Tensors{net->first->bias.expand_as(in[0])};
    };
  };
  model.layers.insert(model.layers.begin(), [](Builder&) -> Layer {
    return [](const Tensors& in, const Microbatch& m) { return Tensors{in[0] * m.input("x")}; };
  });
  EXPECT_EQUAL_VERDICT(check(model, "dp=2,zero=3"));
}

TEST(OwnModel, ALayerThatCannotBeRepeatedIsNotRecomputed) {
  Model model = of_modules(1);
  model.stem = [](Builder&) -> Layer {
    return
        [](const Tensors& in, const Microbatch&) { return Tensors{at::dropout(in[0], 0.5, true)}; };
  };
  EXPECT_CONTAINS(error_of([&] { check(model, "recompute=1"); }), "global random generator");
  model.stem = [](Builder& builder) -> Layer {
    std::shared_ptr<Net> net;
    adopt(builder, "stem", [&] { return net = std::make_shared<Net>(); });
    return
        [=](const Tensors& in, const Microbatch&) { return Tensors{in[0] + net->shift.mul_(2)}; };
  };
  EXPECT_CONTAINS(error_of([&] { check(model, "recompute=1"); }), "stem.shift twice");
}

thread_local Operation shared;
thread_local at::Tensor skipped;

TEST(OwnModel, LayersMayShareAGraphAndAnOperationUnlessTheLayoutPartsThem) {
  Model model{.inputs = {"x"}, .loss = squared_error};
  model.stem = [](Builder& builder) -> Layer {
    shared = expand(builder, "shared", 6, {6});
    return [op = shared](const Tensors& in, const Microbatch& m) {
      return Tensors{skipped = op(in[0], m)};
    };
  };
  model.layers.emplace_back([](Builder&) -> Layer {
    return [op = std::exchange(shared, {})](const Tensors& in, const Microbatch& m) {
      return Tensors{op(in[0], m) + std::exchange(skipped, {})};
    };
  });
  EXPECT_EQUAL_VERDICT(check(model, "dp=2,zero=1"));
  EXPECT_CONTAINS(error_of([&] { check(model, "dp=2,zero=3"); }), "did not declare it");
  EXPECT_CONTAINS(error_of([&] { check(model, "dp=2,zero=2"); }), "did not declare it");
}

TEST(OwnModel, AStepThatReducesInBackwardTakesOneBatch) {
  on_engines(of_modules(1), {.reduce_in_backward = true}, [](Engine& engine, World&) {
    engine.forward_backward(regression_batch(1));
    EXPECT_CONTAINS(error_of([&] { engine.forward_backward(regression_batch(2)); }), "one batch");
  });
}

TEST(OwnModel, ALossThatIsAMeanIsCaught) {
  Model model = of_modules(1);
  model.loss = [](const Tensors& outputs, const Microbatch& m) {
    return (outputs[0] - m.input("y")).square().mean();
  };
  const Report report = check(model, "dp=2");
  ASSERT_TRUE(report.verdict == Verdict::Diverged);
  EXPECT_TRUE(report.findings[0].kind == Kind::Loss);
}

TEST(OwnModel, AHandlerThatReducesAgainIsCaught) {
  const auto again = [](Engine& engine) {
    for (const LocalParameter& parameter : engine.parameters()) {
      if (parameter.name == "a.up.bias") engine.group("data").all_reduce(parameter.gradient);
    }
  };
  const Report report = check(of_our_layers(), "dp=3", {.gradient_handlers = {again}});
  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_EQ(report.findings[0].name, "a.up.bias");
  EXPECT_NEAR(report.findings[0].factor.value_or(0), 3, 1e-4);
}

TEST(OwnModel, ASlightErrorSurvivesTheSecondOpinion) {
  const double slight = 3 * check(of_our_layers(), "dp=2").sensitivity;
  const auto nudge = [&](Engine& engine) {
    if (engine.group("data").size() > 1) engine.parameters()[2].gradient.mul_(1 + slight);
  };
  const Report report = check(of_our_layers(), "dp=2", {.gradient_handlers = {nudge}});
  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_EQ(report.findings[0].name, "a.up.weight");
  EXPECT_EQ(report.findings[0].step, 1);
}

TEST(OwnModel, AWeightThatOneRankChangesBehindTheOptimizerIsCaught) {
  const auto meddle = [](Engine& engine) {
    if (engine.group("data").rank() == 1) engine.parameters()[2].value.mul_(1.0001);
  };
  const Report report = check(of_our_layers(), "dp=2", {.gradient_handlers = {meddle}});
  ASSERT_TRUE(report.verdict == Verdict::Diverged);
  EXPECT_TRUE(report.findings[0].kind == Kind::Update);
  EXPECT_EQ(report.findings[0].name, "a.up.weight");
}

TEST(OwnModel, TorchsGlobalRandomnessIsInconclusive) {
  Model model = of_modules(1);
  model.layers.emplace_back([](Builder&) -> Layer {
    return [](const Tensors& inputs, const Microbatch&) {
      return Tensors{at::dropout(inputs[0], 0.5, true)};
    };
  });
  const Report report = check(model, "dp=2");
  EXPECT_TRUE(report.verdict == Verdict::Inconclusive);
  EXPECT_CONTAINS(describe(report), "rankwise::dropout");
}

}  // namespace
}  // namespace rankwise
