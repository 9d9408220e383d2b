#include "checker/diff/checkpoints.h"

#include <gtest/gtest.h>

#include "common/checkpoint/checkpoint.h"
#include "common/numeric/convert.h"
#include "common/weights/safetensors.h"
#include "support/scratch.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

const Shape kShape = {4};
const Placement kSplit = {.splits = {{.axis = {2, 1}}}};
const Placement kReplicated;
const Placement kSummed = {.partial = {{2, 1}}};

/// Compares Rankwise's own checkpoints, of two ranks, with a model whose weight is 1, 2, 3, 4.
class OwnCheckpoint : public testing::Test {
 protected:
  OwnCheckpoint() {
    SafetensorsWriter writer(model_, {{"w", DType::Float64, kShape}});
    writer.write("w", view_of_doubles({1, 2, 3, 4}, kShape));
    writer.finish(Durability::Cached);
  }

  fs::path save(const std::string& run, const Placement& placement,
                const std::vector<std::vector<double>>& values_by_rank) {
    const fs::path staging = stage_checkpoint(scratch_.path() / run, 5);
    std::vector<std::string> parts;
    for (int rank = 0; rank < std::ssize(values_by_rank); ++rank) {
      const Shard shard = placement.shard(kShape, rank);
      const auto local = view_of_doubles(values_by_rank[rank], shard.local_shape());
      parts.push_back(write_checkpoint_shards(
          staging, rank, {{"w", shard, local}, {"optimizer.exp_avg.w", shard, local}}));
    }
    commit_checkpoint(staging, parts, {}, 1);
    return scratch_.path() / run;
  }

  Scratch scratch_;
  fs::path model_ = scratch_.path() / "model.safetensors";
};

TEST_F(OwnCheckpoint, IsComparedWithAModelWithoutItsOptimizerState) {
  const Report report = diff_checkpoints(model_, save("run", kSplit, {{1, 2}, {3, 4}}));
  EXPECT_EQ(report.verdict, Verdict::Equal);
  EXPECT_EQ(report.checked, 1);
  EXPECT_CONTAINS(report.notes.at(0), "step-5");
  EXPECT_CONTAINS(report.notes.at(1), "the optimizer's state");
}

TEST_F(OwnCheckpoint, IsComparedWithAnotherInFull) {
  const fs::path split = save("split", kSplit, {{1, 2}, {3, 4}});
  const Report same = diff_checkpoints(split, save("sum", kSummed, {{1, 1, 1, 1}, {0, 1, 2, 3}}));
  EXPECT_EQ(same.verdict, Verdict::Equal);
  EXPECT_EQ(same.checked, 2);
  const Report other = diff_checkpoints(split, save("other", kSplit, {{1, 2}, {3, 5}}));
  ASSERT_EQ(other.findings.size(), 2);
  EXPECT_EQ(other.findings[0].ranks, std::vector{1});
  EXPECT_CONTAINS(other.findings[0].detail, "worst at [3]: 5 against 4");
}

TEST_F(OwnCheckpoint, ItsReplicasMustAgreeWhateverTheTolerance) {
  const fs::path run = save("run", kReplicated, {{1, 2, 3, 4}, {1, 2, 3, 4.000001}});
  const Report report = diff_checkpoints(model_, run, {.rtol = 0.1});
  EXPECT_EQ(report.findings.at(0).cause, Cause::ReplicasDiffer);
}

TEST_F(OwnCheckpoint, MayHaveAGap) {
  const Report report = diff_checkpoints(model_, save("run", kSplit, {{1, 2}}));
  EXPECT_CONTAINS(report.findings.at(0).detail, "no shard holds [2:4]");
}

}  // namespace
}  // namespace rankwise
