#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include "checker/diff/recordings.h"
#include "rankwise/record.h"
#include "support/scratch.h"

namespace rankwise {
namespace {

/// One step of a weight that is split by rows, and whose gradient each rank scales by `factor`.
void record(const std::filesystem::path& folder, int world, double factor, bool finishes = true) {
  const at::Tensor weight = at::arange(48, at::kFloat).sin().view({8, 6});
  const Placement rows{.splits = {{.axis = {world}, .dim = 0}}};
  for (int rank = 0; rank < world; ++rank) {
    Recorder recorder(folder, {.rank = rank, .world = world});
    const at::Tensor local = weight.chunk(world)[rank];
    recorder.add(Kind::Weight, "w", local);
    recorder.add(Kind::Tensor, "squares", local.square(), rows.shard({8, 6}, rank));
    recorder.add(Kind::Gradient, "w", local.cos() * factor);
    recorder.add(Kind::Update, "w", local - 0.1 * local.cos());
    if (finishes) recorder.finish_step();
  }
}

TEST(Recorder, WritesWhatDiffJudges) {
  const Scratch scratch;
  const auto serial = scratch.path() / "serial";
  const auto parallel = scratch.path() / "parallel";
  record(serial, 1, 1);
  record(parallel, 2, 1);
  const Report honest = diff_recordings(serial, parallel);
  EXPECT_EQ(honest.verdict, Verdict::Equal);
  EXPECT_EQ(honest.checked, 4);

  record(parallel, 2, 2);
  EXPECT_EQ(diff_recordings(serial, parallel).findings.at(0).factor, 2);
  record(parallel, 2, 1, false);
  EXPECT_EQ(diff_recordings(serial, parallel).verdict, Verdict::Inconclusive);
}

TEST(Recorder, RefusesTwoWritersForOneRankAndAShardThatDoesNotFit) {
  const Scratch scratch;
  Recorder recorder(scratch.path());
  EXPECT_CONTAINS(error_of([&] { Recorder{scratch.path()}; }), "another process is recording");
  const auto misplace = [&] {
    recorder.add(Kind::Tensor, "x", at::ones({3}), Placement().shard({4}, 0));
  };
  EXPECT_CONTAINS(error_of(misplace), "its shard has shape [4]");
}

}  // namespace
}  // namespace rankwise
