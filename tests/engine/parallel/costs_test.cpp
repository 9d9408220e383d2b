// What each layout holds and sends, counted. docs/layouts.md derives the formulas.
#include <gtest/gtest.h>

#include <atomic>

#include "common/base/shape.h"
#include "engine/train/engine_core.h"
#include "engine/train/memory.h"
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
  return call.op == "broadcast" ? delivered : delivered * peers;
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
      const Layout layout{.dp = 4, .zero = true, .zero_group = group};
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

}  // namespace
}  // namespace rankwise
