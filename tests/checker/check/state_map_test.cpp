#include "checker/check/state_map.h"

#include <gtest/gtest.h>

#include "checker/judge/tiling.h"
#include "logs.h"
#include "support/tensors.h"

namespace rankwise::test {
namespace {

using check::Role;
using check::RunLog;

const TensorView kWhole = normal({8, 6}, 1);

nlohmann::json rows(int begin, int end) {
  const auto range = [](int from, int to) { return nlohmann::json::array({{from, to}}); };
  return {
      {"shard", {{"whole", {8, 6}}, {"ranges", {range(begin, end), range(0, 6)}}, {"term", 0}}}};
}

class StateMapTest : public testing::Test {
 protected:
  /// The candidate's values of a reference rank's weight, or nothing.
  std::vector<double> read(const Logs& run, const Logs& own, const std::string& name, int rank = 0,
                           const check::AlignmentRules& rules = {}) {
    const RunLog candidate(run.write());
    const RunLog reference(own.write());
    const check::StateMap map = align(candidate, reference, rules);
    const check::WholeTensor& whole = *map.find(rank, name);
    is_guess = whole.is_guess;
    if (whole.locations.empty()) return {};
    return to_doubles(Tiling(map.read(whole, Role::Weight, 0)).read_all());
  }

  Scratch scratch;
  Logs serial = Logs(scratch, "serial", 1).add(0, "weight", "w", kWhole);
  Logs two = Logs(scratch, "two", 2);
  bool is_guess = false;
};

TEST_F(StateMapTest, FindsShardsByTheirValuesInAnyOrderAndUnderAnyName) {
  two.add(0, "weight", "v", kWhole.box({0, 3}, {8, 3}))
      .add(1, "weight", "v", kWhole.box({0, 0}, {8, 3}));
  EXPECT_EQ(read(two, serial, "w"), to_doubles(kWhole));
  EXPECT_FALSE(is_guess);
}

TEST_F(StateMapTest, LeavesAWeightUnplacedThatTheShardsDoNotCover) {
  two.add(0, "weight", "v", kWhole.box({0, 0}, {4, 6}))
      .add(1, "weight", "v", kWhole.box({0, 0}, {4, 6}));
  EXPECT_TRUE(read(two, serial, "w").empty());
}

TEST_F(StateMapTest, GuessesByShapeUnlessItIsTold) {
  const TensorView other = normal({8, 6}, 2);
  two.add(0, "weight", "w", other.box({0, 0}, {4, 6}))
      .add(1, "weight", "w", other.box({4, 0}, {4, 6}));
  EXPECT_EQ(read(two, serial, "w"), to_doubles(other));
  EXPECT_TRUE(is_guess);
  EXPECT_NE(read(two, serial, "w", 0, {.place = {"w=0,blocks=2"}}), to_doubles(other));
  EXPECT_FALSE(is_guess);
}

TEST_F(StateMapTest, FindsTheReferencesWeightInAFusedOne) {
  const Logs apart = Logs(scratch, "apart", 1)
                         .add(0, "weight", "q", kWhole.box({0, 0}, {4, 6}))
                         .add(0, "weight", "k", kWhole.box({4, 0}, {4, 6}));
  EXPECT_EQ(read(serial, apart, "k"), to_doubles(kWhole.box({4, 0}, {4, 6})));
}

TEST_F(StateMapTest, CutsOneShardingToAnother) {
  two.add(0, "weight", "w", kWhole.box({0, 0}, {3, 6}), rows(0, 3))
      .add(1, "weight", "w", kWhole.box({3, 0}, {5, 6}), rows(3, 8));
  const Logs other = Logs(scratch, "other", 2)
                         .add(0, "weight", "w", normal({2, 6}, 3), rows(0, 2))
                         .add(1, "weight", "w", normal({6, 6}, 4), rows(2, 8));
  EXPECT_EQ(read(two, other, "w", 1), to_doubles(kWhole.box({2, 0}, {6, 6})));
}

}  // namespace
}  // namespace rankwise::test
