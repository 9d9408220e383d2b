#include <fmt/format.h>
#include <gtest/gtest.h>
#include <torch/nn/modules/linear.h>

#include <atomic>
#include <latch>
#include <mutex>

#include "engine/layout/sweep.h"
#include "engine/parallel/builder.h"
#include "engine/verify/verify.h"
#include "rankwise/layers.h"
#include "support/scratch.h"
#include "support/tapped_world.h"
#include "support/tiny_models.h"

namespace rankwise {
namespace {

/// With all that could disturb a sum: a tie, biases, dropout, a window, and sizes that halve oddly.
LanguageModel awkward_model(const std::string& type, int layers = 2) {
  return language_model(
      {{{"model_type", type},
        {"num_hidden_layers", layers},
        {"hidden_size", 36},
        {"num_attention_heads", type == "gpt2" ? 12 : 8},
        {"num_key_value_heads", 4},
        {"head_dim", 6},
        {"intermediate_size", 21},
        {"n_inner", 21},
        {"vocab_size", 29},
        {"tie_word_embeddings", true},
        {"attention_bias", true},
        {"attention_dropout", 0.1},
        {"use_sliding_window", true},
        {"sliding_window", type == "qwen3" ? nlohmann::json(3) : nlohmann::json()},
        {"max_window_layers", 1},
        {"initializer_range", 0.2}},
       "an awkward config"});
}

void expect_same_bits(const Layout& layout, const Model& model, at::ScalarType dtype,
                      const Batches& batches, Transport transport = Transport::Threads) {
  SCOPED_TRACE(fmt::format("{} in {}", layout.text(), c10::toString(dtype)));
  const Report report = verify(model, batches,
                               {.engine = {.layout = layout,
                                           .dtype = dtype,
                                           .loss_scaling = {.initial = 64},
                                           .reduce_in_backward = layout.ranks() % 8 == 0,
                                           .same_bits = true},
                                .launch = {.transport = transport}});
  EXPECT_EQUAL_VERDICT(report);
  EXPECT_EQ(report.sensitivity, 0);
  EXPECT_TRUE(std::ranges::all_of(report.measurements, [](auto& m) { return m.allowed == 0; }));
}

TEST(SameBits, HoldInEachKindOfLayout) {
  int turn = 0;
  for (const char* type : {"gpt2", "qwen3"}) {
    const Model model = awkward_model(type).model;
    for (const char* text :
         {"dp=4,microbatches=4", "tp=4,microbatches=8", "tp=4,sp=1,recompute=1",
          "dp=2,pp=2,tp=2,zero=1,scatter=1", "dp=4,zero=2,zero_group=2,microbatches=4,tp=2,sp=1",
          "dp=4,zero=3,pp=2,schedule=zero_bubble", "chunks=2,microbatches=2,schedule=gpipe"}) {
      const auto dtype = std::array{at::kFloat, at::kBFloat16, at::kFloat, at::kHalf}[turn++ % 4];
      expect_same_bits(Layout::parse(text), model, dtype, random_batches(29, 21));
    }
  }
}

TEST(SameBits, HoldOnGlooAndWithRanksThatGetNoExample) {
  expect_same_bits(Layout::parse("dp=4,microbatches=2"), awkward_model("gpt2").model, at::kFloat,
                   random_batches(29, 5), Transport::Gloo);
  expect_same_bits(Layout::parse("tp=4,microbatches=4"), awkward_model("qwen3").model, at::kFloat,
                   random_batches(29, 3), Transport::Gloo);
}

TEST(SameBits, HoldForPackedDocuments) {
  const auto packed = [](int64_t step) {
    Batch batch = random_batches(29, 6, 9)(step);
    batch.tensors["positions"] = at::arange(9) % at::arange(2, 8).unsqueeze(1);
    return batch;
  };
  for (const char* type : {"gpt2", "llama"}) {
    expect_same_bits(Layout::parse("dp=2,tp=4,sp=1,microbatches=2"), awkward_model(type).model,
                     at::kFloat, packed);
  }
}

TEST(SlowSameBits, HoldInTheSweep) {
  for (const auto& [type, dtype] : {std::pair{"gpt2", at::kBFloat16}, {"qwen3", at::kFloat}}) {
    const Model model = awkward_model(type, 4).model;
    for (const Layout& layout : sweep_layouts(8, capacity_of(model, true))) {
      expect_same_bits(layout, model, dtype, random_batches(29, 11));
    }
  }
}

std::string refusal(const std::string& layout, const Model& model,
                    at::ScalarType dtype = at::kFloat) {
  return error_of([&] {
    verify(model, random_batches(29),
           {.engine = {.layout = Layout::parse(layout), .dtype = dtype, .same_bits = true}});
  });
}

TEST(SameBits, RefuseOtherLayoutsWithOneThatWorks) {
  const Model model = awkward_model("gpt2", 6).model;
  for (const auto& [asked, nearby] :
       {std::pair{"dp=3", "dp=2"},
        {"tp=6", "dp=2,tp=2"},
        {"pp=3", "pp=3,microbatches=4"},
        {"cp=2,dp=2", "dp=4"},
        {"tp=4,mode=2d", "tp=4"},
        {"pp=3,chunks=2,microbatches=6", "pp=3,microbatches=8,chunks=2,schedule=gpipe"}}) {
    const std::string error = refusal(asked, model);
    EXPECT_CONTAINS(error, "same-bits");
    EXPECT_TRUE(error.ends_with(std::string("Try ") + nearby)) << error;
    expect_same_bits(Layout::parse(nearby), model, at::kFloat, random_batches(29));
  }
}

TEST(SameBits, RefuseWhatTheyCannotOrder) {
  const Model plain = awkward_model("gpt2").model;
  EXPECT_CONTAINS(refusal("", plain, at::kDouble), "fp64");
  EXPECT_CONTAINS(refusal("", tiny_model("mixtral").model), "experts");
  Model model = plain;
  model.layers.push_back(module_layer("fc", [] { return torch::nn::Linear(36, 36); }));
  model.costs.clear();
  EXPECT_CONTAINS(refusal("", model), "fc is an ordinary module");
  model.layers.assign(3, plain.layers[0]);
  EXPECT_CONTAINS(refusal("", model), "more share h.0.");
  on_engines(plain, {.same_bits = true}, [](Engine& engine, World&) {
    const Batch batch = random_batches(29)(1);
    engine.forward_backward(batch);
    EXPECT_CONTAINS(error_of([&] { engine.forward_backward(batch); }), "takes one batch");
  });
}

TEST(SameBits, RefuseAUseWhoseGradientTheyCannotOrder) {
  const auto with_layer = [](const auto& apply) {
    Model model = awkward_model("gpt2").model;
    model.layers[0] = [=](Builder& builder) -> Layer {
      const Operation up = expand(builder, "up", 36, {8});
      const Operation down = contract(builder, "down", {8}, 36);
      return [=](const Tensors& inputs, const Microbatch& microbatch) {
        const auto mlp = [&](const at::Tensor& x) { return down(up(x, microbatch), microbatch); };
        return Tensors{inputs[0] + apply(mlp, inputs[0])};
      };
    };
    return model;
  };
  expect_same_bits(Layout::parse("dp=2"), with_layer([](auto& mlp, auto& x) { return mlp(x); }),
                   at::kFloat, random_batches(29));
  EXPECT_CONTAINS(refusal("", with_layer([](auto& mlp, auto& x) { return mlp(mlp(x)); })),
                  "uses up.weight twice");
  EXPECT_CONTAINS(refusal("", with_layer([](auto& mlp, auto& x) { return mlp(x.mean(0, true)); })),
                  "up.weight got 1 rows");
}

/// Swaps what the second and the third of four ranks bring to one of their collectives.
class Swap {
 public:
  Swap(std::string group, int index) : group_(std::move(group)), index_(index) {}

  void operator()(const TappedCall& call) {
    if (call.group != group_ || call.index != index_) return;
    inputs_[call.local_rank] = call.inputs;
    arrived_.arrive_and_wait();
    was_reached = true;
    const auto replace = [&](const at::Tensor& output, const at::Tensor& swapped) {
      if (!output.equal(swapped)) changed_bits = true;
      output.variable_data().copy_(swapped);
    };
    if (call.op == "reduce_scatter") {
      const auto term = [&](int rank) { return inputs_[rank][call.local_rank]; };
      replace(call.outputs[0], (term(0) + term(2)) + (term(1) + term(3)));
    } else if (call.op == "all_gather" && call.outputs[1].is_floating_point() &&
               call.outputs[1].sizes() == call.outputs[2].sizes()) {
      replace(call.outputs[1], inputs_[2][0]);
      replace(call.outputs[2], inputs_[1][0]);
    }
  }

  std::atomic<bool> was_reached = false, changed_bits = false;

 private:
  std::string group_;
  int index_;
  std::array<Tensors, 4> inputs_;
  std::latch arrived_{4};
};

Verdict verdict_with(Swap& swap, const std::string& layout, const Model& model) {
  Verdict verdict{};
  launch(4, {}, [&](World& world) {
    TappedWorld tapped(world, std::ref(swap));
    const Report report =
        verify_on(tapped, model, random_batches(29, 8, 8),
                  {.engine = {.layout = Layout::parse(layout), .same_bits = true}, .steps = 1});
    if (world.rank() > 0) return std::string();
    verdict = report.verdict;
    EXPECT_EQ(describe(report).find("bit for bit") != std::string::npos, verdict == Verdict::Equal);
    return std::string();
  });
  return verdict;
}

TEST(SameBits, TwoSwappedTermsAreCaughtInAnyCollective) {
  for (const auto& [layout, group, type] : {std::tuple{"tp=4", "tensor", "qwen3"},
                                            {"tp=4,sp=1", "tensor", "gpt2"},
                                            {"dp=4", "data", "gpt2"},
                                            {"dp=4,zero=2", "data", "gpt2"}}) {
    const Model model = awkward_model(type, 1).model;
    int caught = 0;
    for (int index = 0;; ++index) {
      Swap swap(group, index);
      const Verdict verdict = verdict_with(swap, layout, model);
      EXPECT_TRUE(verdict == (swap.changed_bits ? Verdict::Diverged : Verdict::Equal))
          << "call " << index << " under " << layout;
      if (!swap.was_reached) break;
      caught += swap.changed_bits ? 1 : 0;
    }
    EXPECT_GE(caught, 3) << layout;
    RecordProperty(layout, caught);
  }
}

}  // namespace
}  // namespace rankwise
