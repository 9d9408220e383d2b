#include <fmt/format.h>
#include <gtest/gtest.h>

#include "engine/layout/sweep.h"
#include "engine/parallel/builder.h"
#include "support/scratch.h"
#include "support/tiny_models.h"

namespace rankwise {
namespace {

void expect_equal_under(const std::vector<std::string>& layouts, const LanguageModel& model,
                        const VerifyOptions& options = {}) {
  for (const std::string& layout : layouts) {
    SCOPED_TRACE(layout);
    EXPECT_EQUAL_VERDICT(verify_under(layout, model, options));
  }
}

std::vector<std::string> one_of_each_mode() {
  return {"dp=2,pp=2,tp=2,zero=1", "tp=3,sp=1,microbatches=2",
          "pp=2,tp=4,mode=2d",     "tp=8,mode=2.5d,depth=2",
          "tp=8,mode=3d",          "dp=2,cp=2,pp=2,zero=3,recompute=1,schedule=zero_bubble"};
}

class Architecture : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(All, Architecture, testing::Values("gpt2", "llama", "mixtral"));

TEST(Verify, OneNormServesTheHeadsOfAllRanks) {
  expect_equal_under({"dp=2,tp=2,zero=1", "tp=3,sp=1", "tp=8,mode=2.5d,depth=2", "tp=8,mode=3d"},
                     tiny_model("qwen3", 1));
}

TEST_P(Architecture, EveryLayoutOfUpToEightRanksIsEqual) {
  const LanguageModel model = tiny_model(GetParam(), 4);
  std::vector<std::string> layouts;
  for (const Layout& layout : sweep_layouts(8, capacity_of(model.model))) {
    layouts.push_back(layout.text());
  }
  expect_equal_under(layouts, model, {.engine = {.reduce_in_backward = true}});
}

TEST_P(Architecture, GridsOfSideThreeAreEqual) {
  expect_equal_under({"tp=9,mode=2d", "tp=18,mode=2.5d,depth=2", "tp=27,mode=3d"},
                     tiny_model(GetParam(), 1));
}

TEST_P(Architecture, EveryDtypeIsEqual) {
  for (const auto dtype : {at::kDouble, at::kBFloat16, at::kHalf}) {
    SCOPED_TRACE(dtype);
    expect_equal_under(one_of_each_mode(), tiny_model(GetParam()), {.engine = {.dtype = dtype}});
  }
}

TEST(Verify, ProcessesOnGlooAreEqual) {
  const VerifyOptions gloo{.launch = {.transport = Transport::Gloo}};
  expect_equal_under({"dp=3,tp=2", "dp=3,pp=2,zero=1",
                      "pp=2,tp=2,chunks=2,microbatches=4,overlap=1,scatter=1", "tp=4,mode=2d"},
                     tiny_model("gpt2", 4), gloo);
  expect_equal_under({"dp=2,ep=2,tp=2,sp=1", "tp=8,mode=3d"}, tiny_model("mixtral", 1), gloo);
}

TEST(Verify, ShardsTravelOnGlooWhileLayersCompute) {
  expect_equal_under(
      {"dp=3,zero=3,microbatches=2", "dp=2,pp=2,schedule=zero_bubble,overlap=1",
       "dp=2,cp=2,zero=2,zero_group=1"},
      tiny_model("gpt2"),
      {.engine = {.reduce_in_backward = true}, .launch = {.transport = Transport::Gloo}});
}

TEST(Verify, ARingTakesLongShortAndPackedSequencesAndAWindow) {
  nlohmann::json config = tiny_model("mistral", 1).config;
  config["sliding_window"] = 300;
  const Model model = language_model({config, "a tiny config"}).model;
  for (const int64_t length : {1, 5, 1100}) {
    for (const bool is_packed : {false, true}) {
      const auto batches = [=](int64_t step) {
        Batch batch = random_batches(31, length > 5 ? 1 : 9, length)(step);
        const auto positions = at::arange(length).remainder(1 + length * 2 / 5);
        if (is_packed) batch.tensors["positions"] = positions.expand_as(batch.tensors["tokens"]);
        return batch;
      };
      SCOPED_TRACE(fmt::format("{} tokens, packed: {}", length, is_packed));
      const Layout layout{.cp = length > 5 ? 2 : 3};
      EXPECT_EQUAL_VERDICT(verify(model, batches, {.engine = {.layout = layout}, .steps = 1}));
    }
  }
}

TEST(Verify, ExpertsCombineWithEveryMode) {
  expect_equal_under({"dp=2,ep=2,tp=4,mode=2d", "dp=2,ep=2,tp=8,mode=2.5d,depth=2",
                      "dp=4,ep=2,tp=8,mode=3d,zero=1"},
                     tiny_model("mixtral", 1));
}

TEST(Verify, AnExpertMayGetNoToken) {
  // One token goes to two of the four experts, and three of the four ranks have no token at all.
  const LanguageModel model = tiny_model("mixtral", 1);
  const Batches one_token = [](int64_t step) {
    return Batch{
        {{"tokens", at::full({1, 1}, step, at::kLong)}, {"labels", at::ones({1, 1}, at::kLong)}}};
  };
  EXPECT_EQUAL_VERDICT(verify(model.model, one_token, {.engine = {.layout = {.dp = 4, .ep = 4}}}));
}

TEST(Verify, ALowPrecisionIsBlunterAndSaysSo) {
  const LanguageModel model = tiny_model("gpt2");
  const auto sensitivity = [&](at::ScalarType dtype) {
    return verify_under("tp=2", model, {.engine = {.dtype = dtype}}).sensitivity;
  };
  EXPECT_LT(sensitivity(at::kDouble), 1e-13);
  EXPECT_LT(sensitivity(at::kFloat), 1e-5);
  EXPECT_GT(sensitivity(at::kBFloat16), 1e-3);
}

TEST(Verify, StepsThatOverflowProveNothing) {
  VerifyOptions options{.engine = {.dtype = at::kHalf,
                                   .loss_scaling = {.initial = 1e9, .backoff = 1e-6, .most = 1e9}},
                        .steps = 1};
  EXPECT_TRUE(verify_under("tp=2", tiny_model("gpt2"), options).verdict == Verdict::Inconclusive);
  options.steps = 2;
  const Report report = verify_under("tp=2", tiny_model("gpt2"), options);
  EXPECT_EQUAL_VERDICT(report);
  EXPECT_CONTAINS(describe(report), "overflowed");
}

TEST(SlowGloo, ThirtyTwoProcessesFormTheGroupsOfEveryMode) {
  const std::string agreed = launch(32, {.transport = Transport::Gloo}, [](World& world) {
    int64_t groups = 0;
    for (const char* text :
         {"dp=4,pp=2,tp=4,mode=2d", "dp=2,pp=2,tp=8,mode=2.5d,depth=2", "dp=2,pp=2,tp=8,mode=3d"}) {
      const Layout layout = Layout::parse(text);
      Engine engine(world, tiny_model("gpt2").model, {.layout = layout});
      const int r = world.rank();
      const int t = r % layout.tp;
      std::map<std::string, int> local_ranks = {{"data", r / (2 * layout.tp)},
                                                {"pipeline", r / layout.tp % 2},
                                                {"tensor", t},
                                                {"model", r % (2 * layout.tp)}};
      if (layout.mode == TensorMode::TwoD) {
        local_ranks.insert({{"2d_row", t % 2}, {"2d_col", t / 2}});
      }
      if (layout.mode == TensorMode::TwoAndHalfD) {
        local_ranks.insert({{"2p5d_row", t % 2},
                            {"2p5d_col", t / 2 % 2},
                            {"2p5d_dep", t / 4},
                            {"2p5d_xz", t / 2}});
      }
      if (layout.mode == TensorMode::ThreeD) {
        local_ranks.insert({{"3d_weight", t % 2},
                            {"3d_input", t / 2 % 2},
                            {"3d_output", t / 4},
                            {"3d_input_x_weight", t % 4},
                            {"3d_output_x_weight", t / 4 * 2 + t % 2}});
      }
      for (const auto& [kind, local_rank] : local_ranks) {
        const Group group = engine.group(kind);
        const auto heard = group.all_gather(at::full({1}, r, at::kInt));
        groups += group.rank() == local_rank && heard.equal(at::tensor(group.members()));
      }
    }
    const auto total = at::full({1}, groups, at::kLong);
    world.everyone().all_reduce(total);
    return std::to_string(total.item<int64_t>());
  });
  EXPECT_EQ(agreed, std::to_string(32 * (6 + 8 + 9)));
}

}  // namespace
}  // namespace rankwise
