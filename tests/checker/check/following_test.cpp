#include <gtest/gtest.h>

#include "checker/check/data_plan.h"
#include "checker/check/draws.h"
#include "logs.h"

namespace rankwise::test {
namespace {

using check::RunLog;
using Values = std::vector<double>;

class Following : public testing::Test {
 protected:
  static void feed(Logs& logs, int rank, const TensorView& input) {
    logs.add(rank, "source", "x", input, {{"is_input", true}, {"draws", nlohmann::json::array()}})
        .add(rank, "input", "0", input);
  }

  Scratch scratch;
  Logs run = Logs(scratch, "run", 2);
  Logs serial = Logs(scratch, "serial", 1);
};

TEST_F(Following, FindsTheFirstStageInAnyOrderOfRanks) {
  const auto first_stages = [&](const std::vector<int>& fed) {
    Logs logs(scratch, "mesh", 8);
    for (const int rank : fed) feed(logs, rank, integers({rank}, {1}));
    const RunLog log(logs.write());
    std::vector<int> found(8);
    for (int rank = 0; rank < 8; ++rank) found[rank] = first_stage_of(log, 1, rank);
    return found;
  };
  EXPECT_EQ(first_stages({0, 1}), (std::vector{0, 1, 0, 1, 0, 1, 0, 1}));
  EXPECT_EQ(first_stages({0, 4}), (std::vector{0, 0, 0, 0, 4, 4, 4, 4}));
  EXPECT_EQ(first_stages({0, 1, 4, 5}), (std::vector{0, 1, 0, 1, 4, 5, 4, 5}));
}

TEST_F(Following, TakesPeersWithTheSameRowsOnce) {
  for (const int rank : {0, 1}) feed(run, rank, integers({1, 2}, {2}));
  EXPECT_EQ(data_ranks(RunLog(run.write()), 1).size(), 1);
}

TEST_F(Following, ReplacesNothingIfTheGlobalBatchIsTheSame) {
  feed(run, 0, integers({1, 3}, {2}));
  feed(run, 1, integers({2, 4}, {2}));
  feed(serial, 0, integers({1, 2, 3, 4}, {4}));
  const auto plan = plan_data(RunLog(run.write()), RunLog(serial.write()));
  EXPECT_TRUE(plan.is_same_batch);
  EXPECT_TRUE(plan.replacements.empty());
}

TEST_F(Following, PadsAsTheProgramDoesAndDoubtsPaddingThatNothingMasks) {
  feed(run, 0, integers({5, 9, 9}, {1, 3}));
  feed(run, 1, integers({1, 2, 3, 4}, {1, 4}));
  feed(serial, 0, integers({7, 7}, {1, 2}));
  const RunLog candidate(run.write());
  const auto plan = plan_data(candidate, RunLog(serial.write()));
  EXPECT_EQ(to_doubles(join(candidate, plan.replacements.at({0, "x"}), 0).value()),
            (Values{5, 9, 9, 9, 1, 2, 3, 4}));
  EXPECT_NE(plan.doubts.at(1).text.find("train.py:7"), std::string::npos);
}

TEST_F(Following, DealsRowsThatDivideAndNoOthers) {
  feed(run, 0, integers({1, 2, 3}, {3}));
  feed(run, 1, integers({4, 5, 6}, {3}));
  const RunLog candidate(run.write());
  const auto sources = candidate.all(check::Role::Source, 1);
  EXPECT_EQ(to_doubles(join(candidate, deal(sources, 3).at(1), 0).value()), (Values{3, 4}));
  EXPECT_TRUE(deal(sources, 4).empty());
}

TEST_F(Following, JoinsMasksInTheOrderOfTheReferencesRows) {
  feed(run, 0, integers({1, 3}, {2}));
  feed(run, 1, integers({2, 4}, {2}));
  run.add(0, "draw", "0  0", integers({10, 30}, {2}))
      .add(1, "draw", "0  0", integers({20, 40}, {2}));
  const RunLog candidate(run.write());
  const check::StateMap map{.candidate = &candidate};
  check::DrawJoiner joiner(map, 0);
  ASSERT_TRUE(joiner.begin_pass(1, integers({4, 1, 2}, {3})));
  const auto draw = joiner.draw({.shape = {3}}).value();
  EXPECT_EQ(to_doubles(draw.values), (Values{40, 10, 20}));
  EXPECT_FALSE(draw.is_guess);
  EXPECT_FALSE(joiner.begin_pass(1, integers({4}, {1})));
}

TEST_F(Following, JoinsThePeersSharesOfAMaskAsAGuess) {
  for (const int rank : {0, 1}) {
    feed(run, rank, integers({1, 2}, {2}));
    run.add(rank, "draw", "0  0", integers({rank, 10 + rank}, {2, 1}));
  }
  const RunLog candidate(run.write());
  const check::StateMap map{.candidate = &candidate};
  check::DrawJoiner joiner(map, 0);
  ASSERT_TRUE(joiner.begin_pass(1, integers({1, 2}, {2})));
  const auto draw = joiner.draw({.shape = {2, 2}}).value();
  EXPECT_EQ(to_doubles(draw.values), (Values{0, 1, 10, 11}));
  EXPECT_TRUE(draw.is_guess);
}

}  // namespace
}  // namespace rankwise::test
