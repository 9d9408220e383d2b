#pragma once

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <optional>

#include "formats/checkpoint.h"
#include "train/settings.h"

namespace rankwise {

/// Where a training run keeps checkpoints/, metrics.jsonl and model/.
class RunFolder {
 public:
  /// Chooses the folder, and throws if writing there would replace another run unasked.
  RunFolder(const Settings& settings, const std::optional<Checkpoint>& resumed);

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path model() const { return path_ / "model"; }

  /// For rank 0: clears what is to be replaced, and keeps the metrics of the first `steps_done`.
  void open(int64_t steps_done);
  void log(const nlohmann::ordered_json& metrics);

 private:
  std::filesystem::path metrics_file() const { return path_ / "metrics.jsonl"; }
  bool holds_a_run() const;

  std::filesystem::path path_;
  /// Whether the run that is there is the one being resumed.
  bool continues_ = false;
  std::ofstream metrics_;
};

}  // namespace rankwise
