#include "rankwise/gtest.h"

#include <ATen/ATen.h>
#include <torch/nn/module.h>

#include "support/scratch.h"

namespace rankwise::test {
namespace {

using Dict = c10::Dict<std::string, at::Tensor>;

at::Tensor counting(at::IntArrayRef shape) {
  return at::arange(c10::multiply_integers(shape), at::kFloat).view(shape);
}

TEST(Assertions, CloseTakesItsDefaultsFromTheDtype) {
  const auto one = at::ones({3}, at::kDouble);
  for (const auto& [type, passes, fails] : {std::tuple{at::kDouble, 1e-7, 1e-6},
                                            {at::kFloat, 1e-5, 2e-5},
                                            {at::kHalf, 1e-3, 2e-3},
                                            {at::kBFloat16, 1.6e-2, 2.4e-2},
                                            {at::kLong, 0.0, 1.0}}) {
    RANKWISE_EXPECT(are_close((one + passes).to(type), one.to(type))) << type;
    EXPECT_FALSE(are_close((one + fails).to(type), one.to(type))) << type;
  }
  RANKWISE_EXPECT(are_close(one * 1.1, one, {.rtol = 0.2, .atol = 0}));
  EXPECT_CONTAINS(error_of([&] { (void)are_close(one, one, {.rtol = 1}); }), "both rtol and atol");
  EXPECT_CONTAINS(error_of([&] { (void)are_close(one, one, {.rtol = NAN, .atol = 0}); }),
                  "at least 0");
}

TEST(Assertions, AFailureGivesTheWorstElement) {
  const auto expected = counting({2, 3});
  const auto actual = expected.clone();
  actual[0][1] = 1.5;
  actual[1][2] = 7;
  EXPECT_CONTAINS(are_equal(actual, expected).message(),
                  "2 of 6 elements differ; worst at [1, 2]: 7 instead of 5");
  RANKWISE_EXPECT(differ(actual, expected));
  EXPECT_FALSE(differ(expected, expected));
}

TEST(Assertions, ShapesDtypesAndNanNeverPassByAccident) {
  const auto ones = at::ones({3});
  EXPECT_EQ(are_close(ones, at::ones({1})).message(), "shape [3] instead of [1]");
  EXPECT_FALSE(differ(ones, at::zeros({1})));
  EXPECT_EQ(are_close(ones, ones.to(at::kDouble)).message(), "dtype float32 instead of float64");
  RANKWISE_EXPECT(are_close(ones, ones.to(at::kDouble), {.check_dtype = false}));
  EXPECT_FALSE(are_close(ones * NAN, ones * NAN));
  RANKWISE_EXPECT(are_equal(ones * NAN, ones * NAN, {.equal_nan = true}));
  EXPECT_EQ(are_close(at::Tensor(), ones).message(), "an undefined tensor instead of a tensor");
}

TEST(Assertions, EveryDifferenceInATreeIsGivenWithItsPath) {
  const auto tree = [](double value, const std::string& key, int64_t step, size_t length) {
    Dict layer;
    layer.insert("weight", at::scalar_tensor(value));
    layer.insert(key, at::ones({2}));
    return c10::IValue(std::tuple{layer, step, std::vector(length, at::ones({1}))});
  };
  const auto expected = tree(1, "bias", 7, 2);
  RANKWISE_EXPECT(are_equal(tree(1, "bias", 7, 2), expected));
  EXPECT_EQ(are_equal(tree(2, "gain", 8, 3), expected).failures,
            (std::vector<std::string>{"0.weight: 2 instead of 1", "0.bias: missing",
                                      "0.gain: not expected", "1: 8 instead of 7",
                                      "2: length 3 instead of 2"}));
  RANKWISE_EXPECT(are_equal(tree(2, "gain", 7, 2), expected, {.ignore = {"0.w*", "bias", "gain"}}));
}

TEST(Assertions, ModulesAreComparedWithTheirBuffers) {
  const auto model = [](double mean) {
    torch::nn::Module module;
    const auto norm = module.register_module("norm", std::make_shared<torch::nn::Module>());
    norm->register_parameter("weight", at::ones({2}));
    norm->register_buffer("mean", at::full({2}, mean));
    return state_of(module);
  };
  RANKWISE_EXPECT(are_close(model(0), model(0)));
  EXPECT_CONTAINS(are_close(model(1), model(0)).message(), "norm.mean: 2 of 2 elements differ");
}

TEST(Assertions, AShardIsHeldToItsPlaceInTheWhole) {
  const auto whole = counting({3, 8});
  const Placement fused{
      .splits = {{.axis = {2, 2}, .dim = 0}, {.axis = {2, 1}, .dim = 1, .blocks = 2}}};
  const auto last = at::tensor({18.F, 19.F, 22.F, 23.F}).view({1, 4});
  RANKWISE_EXPECT(is_shard_of(last, whole, fused, 3));
  EXPECT_FALSE(is_shard_of(last, whole, fused, 2));
  EXPECT_FALSE(is_shard_of(last, whole, fused, 1));
  RANKWISE_EXPECT(is_shard_of(at::empty({0, 8}), whole, {.splits = {{.axis = {4, 1}}}}, 3));
  EXPECT_CONTAINS(error_of([&] { (void)is_shard_of(whole, whole, {.partial = {{2, 1}}}, 0); }),
                  "give is_shard_of the group");
}

TEST(Assertions, TermsOfASumAreAddedAndAllRanksLearnOfAWrongOne) {
  on_ranks(4, [](World& world) {
    const auto group = world.everyone();
    const auto whole = counting({3, 2});
    const Placement placement{.splits = {{.axis = {2, 2}}}, .partial = {{2, 1}}};
    const int rank = world.rank();
    const auto term = whole.tensor_split(2)[rank / 2] * (rank % 2 == 0 ? 0.25 : 0.75);
    RANKWISE_EXPECT(is_shard_of(term, whole, placement, group));

    const auto wrong = is_shard_of(rank == 3 ? term * 2 : term, whole, placement, group);
    ASSERT_EQ(wrong.failures.size(), 2);
    EXPECT_CONTAINS(wrong.failures[0], "rank 2: ");
    EXPECT_EQ(is_shard_of(rank == 1 ? whole : term, whole, placement, group).message(),
              "rank 1: shape [3, 2] instead of [2, 2]");
    EXPECT_CONTAINS(error_of([&] { (void)is_shard_of(term, whole, {.partial = {{3, 1}}}, group); }),
                    "does not fit a group of 4");
  });
}

TEST(Assertions, EveryRankNamesTheOddOneEvenIfItHoldsAPermutation) {
  on_ranks(3, [](World& world) {
    const auto group = world.everyone();
    const auto x = counting({200, 100});
    const bool odd = world.rank() == 0;
    RANKWISE_EXPECT(equal_across(odd ? x.t().contiguous().t() : x, group));
    for (const auto& other : {x.flip(0), x.view({100, 200}), x.view(at::kInt), at::Tensor()}) {
      const auto message = equal_across(odd ? other : x, group).message();
      EXPECT_TRUE(message.starts_with("rank 0 holds")) << message;
      EXPECT_CONTAINS(message, "but ranks [1, 2] hold float32 [200, 100]");
    }
  });
}

void give_up_on_one_rank(World& world) {
  const auto group = world.everyone();
  ASSERT_NE(world.rank(), 1) << "planted";
  group.barrier();
}

TEST(Assertions, AFailureOnOneRankFailsTheTestAndFreesTheOthers) {
  EXPECT_NONFATAL_FAILURE(on_ranks(2, give_up_on_one_rank), "planted");
  EXPECT_NONFATAL_FAILURE(on_ranks(2, give_up_on_one_rank, {.transport = Transport::Gloo}),
                          "planted");
  EXPECT_NONFATAL_FAILURE(RANKWISE_EXPECT(are_equal(at::ones({1}), at::zeros({1}))),
                          "1 instead of 0");
}

TEST(Assertions, SeedsRepeatAndStreamsDiffer) {
  const auto draw = [](uint64_t from, int stream) {
    return at::rand({4}, generator(from, stream));
  };
  RANKWISE_EXPECT(are_equal(draw(1, 2), draw(1, 2)));
  RANKWISE_EXPECT(differ(draw(1, 2), draw(2, 1)));
  seed(5);
  const auto first = at::rand({4});
  seed(5);
  RANKWISE_EXPECT(are_equal(at::rand({4}), first));
}

TEST(Assertions, RanksPrintInTurn) {
  ::testing::internal::CaptureStdout();
  on_ranks(4, [](World& world) { print(world.everyone(), "here", {3, 0, 2}); });
  EXPECT_EQ(::testing::internal::GetCapturedStdout(),
            "[rank 0] here\n[rank 2] here\n[rank 3] here\n");
}

}  // namespace
}  // namespace rankwise::test
