#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "common/sharding/sharded_tensor.h"

// Rankwise's own checkpoints. A save has three steps, between which the ranks must meet: one rank
// stages, all write, and one commits. Until then, the checkpoints before it are untouched.
namespace rankwise {

/// One rank's part of a tensor.
struct LocalShard {
  std::string name;
  Shard shard;
  TensorView local;
};

/// Makes an empty folder in which to write the checkpoint of `step`.
std::filesystem::path stage_checkpoint(const std::filesystem::path& run_dir, int64_t step);

/// Writes this rank's file, and returns its part of the manifest. Replicas may be left out.
std::string write_checkpoint_shards(const std::filesystem::path& staging, int rank,
                                    const std::vector<LocalShard>& shards);

/// Turns `staging` into RUN_DIR/checkpoints/step-N, which it returns. Then removes all but the
/// last `keep` checkpoints up to this one (0 keeps all), and what interrupted saves left.
std::filesystem::path commit_checkpoint(const std::filesystem::path& staging,
                                        const std::vector<std::string>& parts,
                                        const nlohmann::json& state, int keep);

/// `path` if it is a checkpoint; for a run's folder or its checkpoints/, the latest one.
std::optional<std::filesystem::path> find_checkpoint(const std::filesystem::path& path);

/// An open checkpoint. Copies share it, and threads may use it at once.
class Checkpoint {
 public:
  const std::filesystem::path& folder() const;
  const nlohmann::json& state() const;
  /// Sorted.
  std::vector<std::string> names() const;
  bool contains(const std::string& name) const;

  /// Maps the tensor's pieces and verifies their checksums, each only the first time.
  ShardedTensor tensor(const std::string& name) const;
  /// The same, for only those ranks' shards that reach into `wanted`.
  ShardedTensor tensor(const std::string& name, const Shard& wanted) const;

 private:
  friend Checkpoint open_checkpoint(const std::filesystem::path& path);
  struct Files;
  std::shared_ptr<Files> files_;
};

/// Opens what `find_checkpoint` finds, and throws if that is nothing.
Checkpoint open_checkpoint(const std::filesystem::path& path);

}  // namespace rankwise
