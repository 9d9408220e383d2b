#include <gtest/gtest.h>

#include "checker/check/sketch.h"
#include "common/numeric/compare.h"
#include "logs.h"
#include "support/tensors.h"

namespace rankwise::test {
namespace {

using check::RunLog;

TEST(TensorStore, KeepsEqualTensorsOnceWhateverTheirStrides) {
  const Scratch scratch;
  const check::TensorStore store(scratch.path());
  const TensorView column = integers({1, 2, 3, 4}, {2, 2}).box({0, 1}, {2, 1});
  const auto stored = store.put(column);
  EXPECT_EQ(store.put(integers({2, 4}, {2, 1})).digest, stored.digest);
  EXPECT_NE(store.put(integers({2, 4}, {1, 2})).digest, stored.digest);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(scratch.path()), {}), 2);
  EXPECT_TRUE(identical(store.get(stored), column));
}

TEST(TensorStore, RefusesAFileThatWasChanged) {
  const Scratch scratch;
  const check::TensorStore store(scratch.path());
  const auto stored = store.put(integers({7}, {1}));
  scratch.write(stored.digest, std::string(8, '\0'));
  EXPECT_TRUE(error_of([&] { store.get(stored); }).find("damaged") != std::string::npos);
}

TEST(Sketch, KeepsDistancesToAFewPercent) {
  for (unsigned seed = 0; seed < 10; ++seed) {
    const TensorView a = normal({100, 50}, seed);
    const TensorView b = mix(1, a, 1e-3, normal({100, 50}, 100 + seed));
    EXPECT_NEAR(
        compare(check::sketch_of(a), check::sketch_of(b)).distance() / compare(a, b).distance(), 1,
        0.15);
  }
}

TEST(RunLog, NamesARankThatWasNotRecorded) {
  const Scratch scratch;
  const auto folder = Logs(scratch, "run", 3).write();
  EXPECT_EQ(RunLog(folder).last_step(), 1);
  std::filesystem::remove(check::rank_file(folder, 2, "jsonl"));
  EXPECT_TRUE(error_of([&] { RunLog{folder}; }).starts_with("rank 2 was not recorded"));
}

}  // namespace
}  // namespace rankwise::test
