#include <gtest/gtest.h>

#include <set>

#include "engine/data/corpus.h"
#include "engine/train/engine_core.h"
#include "support/scratch.h"
#include "support/tiny_models.h"

namespace rankwise {
namespace {

at::Tensor all_weights(const Engine& engine) {
  Tensors flat;
  for (const LocalParameter& parameter : engine.parameters()) {
    flat.push_back(parameter.value.flatten());
  }
  return at::cat(flat);
}

/// The losses of the steps up to `last`, after loading `from` and before saving in `to`.
std::vector<double> train(const Model& model, const std::string& layout, at::ScalarType dtype,
                          int64_t last, const Scratch* from = nullptr,
                          const Scratch* to = nullptr) {
  const EngineOptions options{
      .layout = Layout::parse(layout),
      .dtype = dtype,
      .optimizer = {.lr = 0.01, .warmup_steps = 2, .decay_steps = 6, .beta2_growth = 9},
      .loss_scaling = {.initial = 1 << 22, .backoff = 1.0 / 1024, .growth_interval = 3}};
  std::vector<double> losses;
  on_engines(model, options, [&](Engine& engine, World& world) {
    if (from != nullptr) engine.load(from->path());
    while (engine.steps() < last) {
      engine.zero_grad();
      const double loss = engine.forward_backward(random_batches(31)(engine.steps()));
      engine.step();
      if (world.rank() == 0) losses.push_back(loss);
    }
    if (to != nullptr) engine.save(to->path());
  });
  return losses;
}

TEST(Engine, ResumingUnderTheSameLayoutGivesTheSameBits) {
  const Model model = tiny_model("gpt2").model;
  for (const auto dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
    const Scratch folder;
    const std::string layout = "dp=2,pp=2,tp=2,zero=1";
    const auto unbroken = train(model, layout, dtype, 7);
    train(model, layout, dtype, 3, nullptr, &folder);
    EXPECT_EQ(train(model, layout, dtype, 7, &folder),
              std::vector(unbroken.begin() + 3, unbroken.end()))
        << dtype;
  }
}

TEST(Engine, ResumingUnderAnotherLayoutContinuesTheCurve) {
  for (const auto& [type, before, after] :
       {std::array<const char*, 3>{"gpt2", "dp=2,tp=2,zero=1", "pp=2,tp=4,mode=2d"},
        {"llama", "tp=8,mode=3d", "dp=3,tp=3,zero=1"},
        {"gpt2", "dp=3,cp=2,zero=3", "dp=2,pp=2,zero=2,schedule=zero_bubble"},
        {"qwen3", "dp=2,zero=2", "dp=2,tp=2,zero=3,recompute=1"},
        {"mixtral", "dp=4,ep=2,zero=1", "dp=4,ep=4,pp=2"}}) {
    const Model model = tiny_model(type).model;
    const Scratch folder;
    const auto unbroken = train(model, before, at::kDouble, 6);
    train(model, before, at::kDouble, 3, nullptr, &folder);
    const auto resumed = train(model, after, at::kDouble, 6, &folder);
    for (int i = 0; i < 3; ++i) EXPECT_NEAR(resumed.at(i), unbroken[3 + i], 1e-9) << type;
  }
}

TEST(Engine, RefusesTheCheckpointOfAnotherModel) {
  const Scratch folder;
  train(tiny_model("gpt2", 2).model, "", at::kFloat, 1, nullptr, &folder);
  const auto refusal = [&](int layers) {
    return error_of([&] { train(tiny_model("gpt2", layers).model, "", at::kFloat, 2, &folder); });
  };
  EXPECT_CONTAINS(refusal(1), "no such parameter");
  EXPECT_CONTAINS(refusal(3), "has no tensor h.2.");
}

TEST(Engine, OneRanksOverflowSkipsTheStepOnAllEvenWithoutClipping) {
  const auto poison = [](Engine& engine) {
    if (engine.steps() > 0 || engine.group("model").rank() != 3) return;
    for (const LocalParameter& p : engine.parameters()) {
      p.gradient.view(-1)[0] = std::numeric_limits<float>::infinity();
    }
  };
  const EngineOptions options{.layout = {.pp = 2, .tp = 2},
                              .dtype = at::kHalf,
                              .optimizer = {.lr = 0.04, .clip = 0, .warmup_steps = 4},
                              .loss_scaling = {.initial = 64},
                              .gradient_handlers = {poison}};
  on_engines(tiny_model("gpt2").model, options, [](Engine& engine, World&) {
    const auto before = all_weights(engine);
    for (const bool overflows : {true, false}) {
      engine.zero_grad();
      engine.forward_backward(random_batches(31)(1));
      const StepResult result = engine.step();
      EXPECT_EQ(result.skipped, overflows);
      EXPECT_EQ(result.lr, 0.01);
      EXPECT_EQ(all_weights(engine).equal(before), overflows);
      EXPECT_EQ(engine.core().loss_scale.value, 32);
    }
  });
}

TEST(Engine, AccumulatesBatchesAndRefusesStaleGradients) {
  on_engines(tiny_model("llama").model, {.layout = {.dp = 2}}, [](Engine& engine, World&) {
    const Batch batch = random_batches(31)(1);
    EXPECT_EQ(engine.evaluate(batch), engine.evaluate(batch));
    EXPECT_NE(engine.forward_backward(batch),
              engine.forward_backward(batch));  // fresh dropout masks
    engine.step();
    EXPECT_CONTAINS(error_of([&] { engine.forward_backward(batch); }), "zero_grad");
    EXPECT_CONTAINS(error_of([&] { engine.step(); }), "zero_grad");
  });
}

TEST(Engine, DropoutDropsItsShareAndScalesTheRest) {
  at::Tensor output;
  Model model{.inputs = {"x"}, .loss = [&](const Tensors& out, const Microbatch&) {
                return (output = out[0]).sum();
              }};
  model.layers.emplace_back([](Builder& builder) -> Layer {
    const auto shift = contract(builder, "shift", {100}, 100, {.init_std = 0});
    return [=](const Tensors& in, const Microbatch& m) {
      return Tensors{dropout("drop", 100, 0.2)(in[0] + shift(in[0], m), m)};
    };
  });
  on_engines(model, {}, [](Engine& engine, World&) {
    engine.forward_backward({{{"x", at::ones({1000, 100})}}});
  });
  EXPECT_NEAR((output == 0).sum().item<double>() / 1e5, 0.2, 0.005);
  EXPECT_TRUE(((output == 0) | (output == 1.25)).all().item<bool>());
}

Corpus counting_bytes(int count, const CorpusOptions& options) {
  std::string bytes(count, 0);
  std::iota(bytes.begin(), bytes.end(), 0);
  return {std::make_shared<TokenStream>(bytes, options.seq_len), "ids", options};
}

TEST(Corpus, SequencesFollowEachOtherAndWrapAround) {
  const Corpus corpus = counting_bytes(11, {.vocabulary = 11, .seq_len = 3, .ignore_token = 8});
  const Batch batch = corpus.training_batch(2, 2);
  EXPECT_TRUE(
      batch.tensors.at("tokens").flatten().equal(at::tensor({6, 7, 8, 0, 1, 2}, at::kLong)));
  EXPECT_TRUE(
      batch.tensors.at("labels").flatten().equal(at::tensor({7, -100, 9, 1, 2, 3}, at::kLong)));
  EXPECT_EQ(batch.loss_terms, 5);
}

TEST(Corpus, EachEpochShufflesAllButTheHeldOutSequences) {
  const Corpus corpus =
      counting_bytes(101, {.vocabulary = 101, .seq_len = 1, .holdout = 0.25, .shuffle_seed = 1});
  const auto epoch = [&](int n) {
    return corpus.training_batch(75 * n, 75).tensors.at("tokens").flatten();
  };
  EXPECT_FALSE(epoch(0).equal(epoch(1)));
  for (const int n : {0, 1}) EXPECT_TRUE(std::get<0>(epoch(n).sort()).equal(at::arange(75)));
  EXPECT_TRUE(
      corpus.held_out_batch(0, 99).tensors.at("tokens").flatten().equal(at::arange(75, 100)));
}

TEST(Corpus, NamesAnIdBeyondTheVocabularyAndDataThatIsTooShort) {
  EXPECT_CONTAINS(error_of([] { counting_bytes(9, {.vocabulary = 7, .seq_len = 2}); }),
                  "id 7 at position 7");
  EXPECT_CONTAINS(error_of([] { counting_bytes(9, {.vocabulary = 9, .seq_len = 9}); }),
                  "has 9 tokens");
}

}  // namespace
}  // namespace rankwise
