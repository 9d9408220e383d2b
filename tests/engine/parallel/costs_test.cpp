// What each layout holds and sends, counted. docs/layouts.md derives the formulas.
#include <gtest/gtest.h>

#include <atomic>

#include "common/base/shape.h"
#include "engine/train/engine_core.h"
#include "engine/train/footprint.h"
#include "engine/train/memory.h"
#include "engine/train/tensor_memory.h"
#include "support/tapped_world.h"
#include "support/tiny_models.h"

namespace rankwise {
namespace {

constexpr int64_t kT = 54;
constexpr int64_t kH = 72;
constexpr int64_t kF = 144;

/// The elements that reach this rank from others, if no element travels more often than it must.
double elements_received(const TappedCall& call) {
  const auto peers = static_cast<double>(call.members.size() - 1);
  double delivered = 0;
  for (const auto& output : call.outputs) delivered += static_cast<double>(output.numel());
  if (call.op == "all_reduce") return 2 * delivered * peers / (peers + 1);
  if (call.op == "all_gather") return delivered - static_cast<double>(call.inputs[0].numel());
  if (call.op == "all_to_all")
    return delivered - static_cast<double>(call.outputs[call.local_rank].numel());
  return call.op == "broadcast" || call.op == "recv" ? delivered : delivered * peers;
}

/// By all ranks together, for one step of one linear layer from kH to kF features on kT tokens.
int64_t bytes_sent(const std::string& text, bool input_major = true) {
  Model model{.inputs = {"x"},
              .loss = [](const Tensors& out, const Microbatch&) { return out[0].sum(); }};
  model.layers.emplace_back([=](Builder& builder) -> Layer {
    const auto linear =
        expand(builder, "fc", kH, {kF}, {.bias = false, .input_major = input_major});
    return [=](const Tensors& in, const Microbatch& m) { return Tensors{linear(in[0], m)}; };
  });
  const Layout layout = Layout::parse(text);
  std::atomic<double> elements = 0;
  launch(layout.ranks(), {}, [&](World& world) {
    TappedWorld tapped(world, [&](const TappedCall& call) {
      const bool is_loss_or_norm =
          !call.outputs.empty() && call.outputs[0].scalar_type() != at::kFloat;
      if (!is_loss_or_norm) elements += elements_received(call);
    });
    Engine engine(tapped, model, {.layout = layout});
    engine.forward_backward({{{"x", at::ones({kT, kH})}}});
    engine.step();
    return std::string();
  });
  return std::llround(elements * sizeof(float));
}

TEST(Costs, OneLinearLayerSendsWhatTheDocsDerive) {
  for (const int64_t q : {2, 3}) {
    const auto tp = [](int64_t ranks) { return "tp=" + std::to_string(ranks); };
    EXPECT_EQ(bytes_sent(tp(q)), 4 * 2 * (q - 1) * kT * kH);
    EXPECT_EQ(bytes_sent(tp(q) + ",sp=1"), 4 * 3 * (q - 1) * kT * kH);
    EXPECT_EQ(bytes_sent(tp(q * q) + ",mode=2d"), 4 * 3 * (q - 1) * (kT * kH + kH * kF));
    EXPECT_EQ(bytes_sent(tp(q * q) + ",mode=2d", false), 4 * 3 * (q - 1) * (kT * kF + kH * kF));
    EXPECT_EQ(bytes_sent(tp(2 * q * q) + ",mode=2.5d,depth=2"),
              4 * (3 * (q - 1) * (kT * kH + 2 * kH * kF) + 2 * kH * kF));
    EXPECT_EQ(bytes_sent(tp(q * q * q) + ",mode=3d"),
              4 * (q - 1) * (3 * kT * kH + 3 * kH * kF + 2 * kT * kF));
  }
}

TEST(Costs, SplitMatricesFallAsOneOverTp) {
  const Model model = language_model(built_in_config()).model;
  for (const char* text : {"tp=4", "tp=4,mode=2d", "tp=9,mode=2d", "tp=8,mode=2.5d,depth=2",
                           "tp=8,mode=3d", "tp=27,mode=3d"}) {
    const Layout layout = Layout::parse(text);
    on_engines(model, {.layout = layout}, [&](Engine& engine, World&) {
      for (const LocalParameter& p : engine.parameters()) {
        if (p.shard.whole.size() < 2 || p.name == "wpe.weight") continue;
        const double fair =
            static_cast<double>(element_count(p.shard.whole)) * layout.depth / layout.tp;
        // The odd vocabulary leaves some ranks one row more.
        EXPECT_NEAR(p.value.storage().nbytes() / 4.0, fair, p.name == "wte.weight" ? 144 : 0)
            << p.name << " under " << text;
      }
    });
  }
}

TEST(Costs, OptimizerStateFallsAsOneOverTheZeroGroupAndThePlanKnowsIt) {
  const Model model = language_model(built_in_config()).model;
  for (const auto dtype : {at::kFloat, at::kBFloat16}) {
    const auto whole = static_cast<double>(memory_by_rank(model, {}, dtype)[0].optimizer);
    for (const int group : {2, 4}) {
      const Layout layout{.dp = 4, .zero = 1, .zero_group = group};
      const auto planned = memory_by_rank(model, layout, dtype);
      on_engines(model, {.layout = layout, .dtype = dtype}, [&](Engine& engine, World& world) {
        size_t state = 0;
        size_t values = 0;
        for (OptimizerSlot& slot : engine.core().optimizer.slots()) {
          values += slot.parameter->value.storage().nbytes();
          for (const auto& [name, tensor] : slot.tensors()) {
            if (!tensor.is_alias_of(slot.parameter->value)) state += tensor.storage().nbytes();
          }
        }
        EXPECT_NEAR(static_cast<double>(state) * group / whole, 1, 1e-3);
        EXPECT_EQ(state, planned[world.rank()].optimizer);
        EXPECT_EQ(values, planned[world.rank()].parameters);
      });
    }
  }
}

TEST(Costs, BetweenStepsZeroKeepsOnlyItsRows) {
  const Model model = language_model(built_in_config()).model;
  const auto whole = static_cast<double>(memory_by_rank(model, {}, at::kFloat)[0].parameters);
  for (const int stage : {2, 3}) {
    const Layout layout{.dp = 4, .zero = stage};
    const auto planned = memory_by_rank(model, layout, at::kFloat);
    on_engines(model, {.layout = layout}, [&](Engine& engine, World& world) {
      engine.forward_backward(random_batches(257, 4, 2)(1));
      int64_t values = 0;
      int64_t gradients = 0;
      for (const ParameterPtr& p : engine.core().parameters) {
        values += static_cast<int64_t>(p->kept_value.storage().nbytes());
        gradients += static_cast<int64_t>(p->kept_gradient.nbytes());
        EXPECT_FALSE(p->gradient.defined());
        EXPECT_EQ(p->value.numel() == 0, stage == 3);
      }
      EXPECT_NEAR(values / whole, stage == 3 ? 0.25 : 1, 1e-3);
      EXPECT_NEAR(gradients / whole, 0.25, 1e-3);
      EXPECT_EQ(values, planned[world.rank()].parameters);
      EXPECT_EQ(gradients, planned[world.rank()].gradients);
    });
  }
}

LanguageModel model_of(const std::string& type, int width, double dropout) {
  return language_model({{{"model_type", type},
                          {"num_hidden_layers", 4},
                          {"hidden_size", width},
                          {"num_attention_heads", 4},
                          {"num_key_value_heads", type == "gpt2" ? 4 : 2},
                          {"head_dim", width / 4},
                          {"intermediate_size", 3 * width},
                          {"vocab_size", 8 * width},
                          {"num_local_experts", 4},
                          {"attention_dropout", dropout},
                          {"attn_pdrop", dropout}},
                         "a config"});
}

TEST(Costs, ThePlanKnowsTheBytesSent) {
  for (const char* type : {"gpt2", "llama", "mixtral"}) {
    const LanguageModel model = model_of(type, 64, 0);
    for (const char* text :
         {"dp=2,pp=2,tp=2,scatter=1,zero=1", "dp=4,zero=2,zero_group=2,microbatches=2",
          "dp=2,zero=3", "cp=4,recompute=1", "tp=2,sp=1,recompute=1", "tp=8,mode=2.5d,depth=2",
          "tp=8,mode=3d"}) {
      Layout layout = Layout::parse(text);
      if (model.model.experts > 0) layout.ep = layout.dp;
      std::atomic<double> bytes = 0;
      launch(layout.ranks(), {}, [&](World& world) {
        TappedWorld tapped(world, [&](const TappedCall& call) {
          if (!call.outputs.empty())
            bytes += elements_received(call) * call.outputs[0].element_size();
        });
        Engine engine(tapped, model.model, {.layout = layout});
        engine.forward_backward(random_batches(model.vocabulary, 8, 32)(1));
        engine.step();
        return std::string();
      });
      double planned = 0;
      for (const Footprint& stage : footprint_by_stage(model, layout, {8, 32})) {
        planned += static_cast<double>(stage.sent) * layout.ranks() / layout.pp;
      }
      EXPECT_NEAR(planned / bytes, 1, 0.05) << type << " under " << text;
    }
  }
}

/// The greatest of all ranks, which are processes so that each has an arena of its own.
double activation_bytes(const LanguageModel& model, const Layout& layout, const StepSize& step) {
  return std::stod(launch(layout.ranks(), {.transport = Transport::Gloo}, [&](World& world) {
    keep_tensor_memory();
    Engine engine(world, model.model,
                  {.layout = layout, .dtype = step.dtype, .reduce_in_backward = true});
    const Batch batch = random_batches(model.vocabulary, step.batch, step.seq_len)(1);
    const auto peak =
        at::full({1}, peak_tensor_memory([&] { engine.forward_backward(batch); }), at::kLong);
    world.everyone().all_reduce(peak, Reduction::Max);
    return std::to_string(peak.item<int64_t>());
  }));
}

TEST(SlowCosts, ThePlanKnowsTheActivations) {
  for (const auto& [type, dropout, step] : {std::tuple{"gpt2", 0.1, StepSize{16, 128}},
                                            {"gpt2", 0.1, {4, 512, at::kBFloat16}},
                                            {"llama", 0, {4, 512}},
                                            {"qwen3", 0, {16, 128, at::kBFloat16}},
                                            {"mixtral", 0, {4, 512}}}) {
    const LanguageModel model = model_of(type, 128, dropout);
    for (const char* text :
         {"dp=2", "cp=4", "tp=2,sp=1,recompute=1", "tp=4,mode=2d", "pp=2,chunks=2,microbatches=4",
          "pp=2,microbatches=4,schedule=zero_bubble"}) {
      const Layout layout = Layout::parse(text);
      const auto stages = footprint_by_stage(model, layout, step);
      const auto planned = std::ranges::max(stages, {}, &Footprint::activations).activations;
      EXPECT_NEAR(planned / activation_bytes(model, layout, step), 1, 0.2)
          << type << " on " << step.seq_len << " tokens under " << text;
    }
  }
}

}  // namespace
}  // namespace rankwise
