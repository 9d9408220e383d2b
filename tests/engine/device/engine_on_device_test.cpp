#include <gtest/gtest.h>
#include <unistd.h>

#include "engine/comm/ranks.h"
#include "engine/device/mock_device.h"
#include "support/tiny_models.h"

namespace rankwise {
namespace {

/// With `top` experts a token, so that more than two terms meet in a row.
LanguageModel mixture(int top) {
  auto config = tiny_model("mixtral").config;
  config["num_experts_per_tok"] = top;
  return language_model({config, "a tiny config"});
}

TEST(OnADevice, ThreadRanksShareItUnderAnyLayout) {
  const VerifyOptions options{.launch = {.device = kMockDevice}, .steps = 1};
  EXPECT_EQUAL_VERDICT(verify_under("dp=2,pp=2,tp=2,zero=1", tiny_model("gpt2"), options));
  EXPECT_EQUAL_VERDICT(verify_under("tp=4,mode=2d", tiny_model("llama"), options));
  EXPECT_EQUAL_VERDICT(verify_under("dp=2,ep=2,tp=2", mixture(3), options));
  EXPECT_EQUAL_VERDICT(verify_under("cp=2,pp=2,zero=3,recompute=1,schedule=zero_bubble",
                                    tiny_model("gpt2"), options));
}

TEST(OnADevice, DocumentsArePacked) {
  const auto batches = [](int64_t step) {
    Batch batch = random_batches(31, 2, 8)(step);
    batch.tensors["positions"] = at::arange(8).remainder(3).repeat({2, 1});
    return batch;
  };
  for (const char* type : {"gpt2", "qwen3"}) {
    const VerifyOptions options{
        .engine = {.layout = {.cp = 2}}, .launch = {.device = kMockDevice}, .steps = 1};
    EXPECT_EQUAL_VERDICT(verify(tiny_model(type, 1).model, batches, options));
  }
}

TEST(OnADevice, SixteenBitsAreVerified) {
  const VerifyOptions options{
      .engine = {.dtype = at::kBFloat16}, .launch = {.device = kMockDevice}, .steps = 1};
  EXPECT_EQUAL_VERDICT(verify_under("tp=2,sp=1", tiny_model("llama"), options));
}

TEST(OnADevice, ARunThatIsResumedHasTheBitsOfOneThatIsNot) {
  const LanguageModel model = mixture(3);
  const Batches batches = random_batches(5, 8, 16);
  const Scratch folder;
  const auto body = [&](World& world) {
    const auto step = [&](Engine& engine, int number) {
      engine.zero_grad();
      engine.forward_backward(batches(number));
      return engine.step().grad_norm;
    };
    const EngineOptions options{.layout = Layout::parse("dp=2")};
    Engine unbroken(world, model.model, options), resumed(world, model.model, options);
    step(unbroken, 1);
    unbroken.save(folder.path());
    resumed.load(folder.path());
    for (const int number : {2, 3}) require(step(unbroken, number) == step(resumed, number));
  };
  EXPECT_EQ(run_ranks(2, {.device = kMockDevice}, body), "no error");
}

TEST(OnADevice, ASingleProcessRankLeavesTheLauncherFreeToFork) {
  const auto process = [](World&) { return std::to_string(getpid()); };
  EXPECT_EQ(launch(1, {.transport = Transport::Gloo}, process), std::to_string(getpid()));
  EXPECT_NE(launch(1, {.transport = Transport::Gloo, .device = kMockDevice}, process),
            std::to_string(getpid()));
  EXPECT_CONTAINS(
      run_ranks(2, {.transport = Transport::Gloo, .device = kMockDevice}, [](World&) {}),
      "need the nccl backend");
}

}  // namespace
}  // namespace rankwise
