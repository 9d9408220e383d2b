#include "common/checkpoint/checkpoint.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <random>
#include <thread>

#include "common/numeric/convert.h"
#include "common/sharding/shares.h"
#include "support/bytes.h"
#include "support/scratch.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

const Shape kShape = {5, 12};
const Placement kFusedColumns = {{{.axis = {2, 1}, .dim = 1, .blocks = 3}}};

double expected(int64_t step, int64_t row, int64_t column) {
  return static_cast<double>(step * 1000 + row * kShape[1] + column);
}

std::vector<double> values_of(int64_t step, const Shard& shard) {
  std::vector<double> values;
  for (const Range& rows : shard.ranges[0]) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (const Range& columns : shard.ranges[1]) {
        for (int64_t c = columns.begin; c < columns.end; ++c) {
          values.push_back(expected(step, row, c));
        }
      }
    }
  }
  return values;
}

fs::path save(const fs::path& run, int64_t step, int keep = 2,
              const std::vector<int>& ranks = {0, 1}) {
  const fs::path staging = stage_checkpoint(run, step);
  Names parts;
  for (const int rank : ranks) {
    const Shard shard = kFusedColumns.shard(kShape, rank);
    const auto local = view_of_doubles(values_of(step, shard), shard.local_shape());
    parts.push_back(write_checkpoint_shards(staging, rank, {{"w", shard, local}}));
  }
  return commit_checkpoint(staging, parts, {{"step", step}, {"lr", 3e-4}}, keep);
}

std::vector<double> load(const Checkpoint& checkpoint, const Shard& shard) {
  const Shape shape = shard.local_shape();
  std::vector<double> values(element_count(shape));
  checkpoint.tensor("w", shard).read("w", shard, [&](const Shape& at, const TensorView& part) {
    for (int64_t row = 0; row < part.shape[0]; ++row) {
      const auto start = (at[0] + row) * shape[1] + at[1];
      to_doubles(part, std::span(values).subspan(start, part.shape[1]), row * part.shape[1]);
    }
  });
  return values;
}

/// The step of the checkpoint at `path`, whose values must all be that step's.
int64_t intact_step(const fs::path& path) {
  const Checkpoint checkpoint = open_checkpoint(path);
  const int64_t step = checkpoint.state().at("step");
  EXPECT_EQ(load(checkpoint, whole_shard(kShape)), values_of(step, whole_shard(kShape)));
  return step;
}

/// Saves each step twice, so that some kills fall where a checkpoint is being replaced.
[[noreturn]] void save_for_ever(const fs::path& run, int64_t first, int keep, int report) noexcept {
  for (int64_t saves = 0;; ++saves) {
    const int64_t step = first + saves / 2;
    save(run, step, keep);
    if (write(report, &step, sizeof step) < 0) _exit(1);
  }
}

TEST(Checkpoint, IsReadUnderAnotherPlacement) {
  const Scratch run;
  save(run.path(), 7);
  const Checkpoint checkpoint = open_checkpoint(run.path());
  EXPECT_EQ(checkpoint.folder(), run.path() / "checkpoints/step-7");
  EXPECT_EQ(checkpoint.names(), Names{"w"});
  EXPECT_EQ(checkpoint.state().at("lr"), 3e-4);
  const Placement grid = {{{.axis = {7, 1}, .dim = 0}, {.axis = {5, 7}, .dim = 1}}};
  for (int rank = 0; rank < 35; ++rank) {
    const Shard shard = grid.shard(kShape, rank);
    EXPECT_EQ(load(checkpoint, shard), values_of(7, shard));
  }
  EXPECT_CONTAINS(error_of([&] { checkpoint.tensor("v"); }), "no tensor \"v\"");
  EXPECT_CONTAINS(error_of([&] { load(checkpoint, whole_shard({5, 13})); }), "[5, 13] is needed");
}

TEST(Checkpoint, NamesAGap) {
  const Scratch run;
  save(run.path(), 1, 1, {0});
  EXPECT_CONTAINS(error_of([&] { intact_step(run.path()); }),
                  "\"w\" has a gap: no shard holds [0:5, 2:4]");
}

TEST(Checkpoint, KeepsTheLastFewAndWhatIsNotOurs) {
  const Scratch run;
  EXPECT_CONTAINS(error_of([&] { open_checkpoint(run.path()); }), "no complete checkpoint");
  run.write("checkpoints/step-1-best/notes", "mine");
  stage_checkpoint(run.path(), 99);
  for (const int step : {8, 9, 10, 10}) save(run.path(), step);
  EXPECT_EQ(names_in(run.path() / "checkpoints"), (Names{"step-1-best", "step-10", "step-9"}));
  EXPECT_EQ(intact_step(run.path()), 10);
  EXPECT_EQ(intact_step(save(run.path(), 3, 1)), 3);
  EXPECT_EQ(intact_step(run.path() / "checkpoints"), 10);
}

TEST(Checkpoint, SurvivesSigkillAtAnyMoment) {
  const Scratch run;
  save(run.path(), 0);
  std::mt19937 random(50);
  int64_t step = 0;
  for (int trial = 0; trial < 50; ++trial) {
    std::array<int, 2> commits{};
    ASSERT_EQ(pipe(commits.data()), 0);
    const pid_t child = fork();
    if (child == 0) save_for_ever(run.path(), step + 1, 1 + trial % 2, commits[1]);
    close(commits[1]);
    // One whole save sets the pace, so the kill falls within the next few on any disk.
    const auto start = std::chrono::steady_clock::now();
    int64_t committed = 0;
    ASSERT_EQ(read(commits[0], &committed, sizeof committed), sizeof committed);
    std::this_thread::sleep_for((std::chrono::steady_clock::now() - start) * (random() % 1000) /
                                500);
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    while (read(commits[0], &committed, sizeof committed) > 0) {
    }
    close(commits[0]);

    step = intact_step(run.path());
    ASSERT_GE(step, committed);
    for (const std::string& name : names_in(run.path() / "checkpoints")) {
      if (name.starts_with("step-")) intact_step(run.path() / "checkpoints" / name);
    }
  }
  save(run.path(), step + 1, 1);
  EXPECT_EQ(names_in(run.path() / "checkpoints").size(), 1);
}

TEST(Checkpoint, SurvivesAFullDisk) {
  const Scratch run;
  const auto manifest_size = fs::file_size(save(run.path(), 1, 1) / "checkpoint.json");
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  for (rlim_t room = 0; room < manifest_size; room += 37) {
    const rlimit small = {room, usual.rlim_max};
    setrlimit(RLIMIT_FSIZE, &small);
    const std::string error = error_of([&] { save(run.path(), 2, 1); });
    setrlimit(RLIMIT_FSIZE, &usual);
    EXPECT_CONTAINS(error, "Make room");
    EXPECT_EQ(intact_step(run.path()), 1);
  }
  std::signal(SIGXFSZ, handler);
  save(run.path(), 2, 1);
  EXPECT_EQ(names_in(run.path() / "checkpoints"), Names{"step-2"});
}

TEST(Checkpoint, DetectsAnyFlippedByteAndNamesTheFile) {
  const Scratch run;
  const fs::path folder = save(run.path(), 1);
  for (const std::string& name : names_in(folder)) {
    const std::string intact = bytes_of(folder / name);
    for (size_t at = 0; at < intact.size(); ++at) {
      std::string damaged = intact;
      damaged[at] = static_cast<char>(damaged[at] ^ (1 << at % 8));
      run.write("checkpoints/step-1/" + name, damaged);
      ASSERT_PRED_FORMAT2(testing::IsSubstring, name,
                          error_of([&] { open_checkpoint(folder).tensor("w"); }))
          << "byte " << at;
    }
    run.write("checkpoints/step-1/" + name, intact);
  }
  fs::remove(folder / "rank-00001.safetensors");
  EXPECT_CONTAINS(error_of([&] { intact_step(folder); }), "rank-00001.safetensors is missing");
}

TEST(Checkpoint, AManifestMayBeReformattedButNotNewer) {
  const Scratch run;
  auto manifest = nlohmann::json::parse(bytes_of(save(run.path(), 1) / "checkpoint.json"));
  run.write("checkpoints/step-1/checkpoint.json", "\xef\xbb\xbf" + manifest.dump(4) + "\r\n");
  EXPECT_EQ(intact_step(run.path()), 1);
  manifest["version"] = 2;
  run.write("checkpoints/step-1/checkpoint.json", manifest.dump());
  EXPECT_CONTAINS(error_of([&] { open_checkpoint(run.path()); }), "format version 2");
}

TEST(Checkpoint, ReadsFormatVersion1) {
  EXPECT_EQ(intact_step(RANKWISE_SOURCE_DIR "/tests/fixtures/checkpoint-v1"), 3);
}

}  // namespace
}  // namespace rankwise
