#pragma once

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <optional>

#include "common/checkpoint/checkpoint.h"
#include "engine/train/settings.h"

namespace rankwise {

/// Where a training run keeps checkpoints/, metrics.jsonl, tensorboard/ and model/.
class RunFolder {
 public:
  /// Throws if writing there would replace another run unasked.
  RunFolder(const Settings& settings, const std::optional<Checkpoint>& resumed);

  ~RunFolder();
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;

  /// Without `--out`, known only once it is open.
  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path model() const { return path_ / "model"; }

  /// For rank 0: locks the folder, and clears all of it but the first `steps_done` of a resumed
  /// run.
  void open(int64_t steps_done);
  void log(const nlohmann::ordered_json& metrics);

 private:
  std::filesystem::path metrics_file() const { return path_ / "metrics.jsonl"; }
  void check_is_free() const;
  std::optional<std::filesystem::path> later_checkpoint() const;

  std::filesystem::path path_;
  bool overwrite_;
  /// The checkpoint that is being resumed, if it belongs to the run in this folder.
  std::optional<std::filesystem::path> continued_;
  int lock_ = -1;
  std::ofstream metrics_, events_;
};

}  // namespace rankwise
