#pragma once

#include <filesystem>
#include <optional>

#include "common/frameworks/megatron_ranks.h"
#include "common/weights/contents.h"

namespace rankwise {

/// One side of a comparison of checkpoints.
struct CheckpointSource {
  Contents contents;
  /// It holds what PEFT added to a model, without that model.
  bool is_adapter = false;
  /// Its files do not say how tensors are split, so `--place` can.
  bool takes_placements = false;
  /// What config.json says, if there is one: whether the output head is the embedding,
  std::optional<bool> ties_head;
  /// and whether the model has a head.
  bool has_head = false;
};

/// Opens a file or folder of any format that holds weights.
CheckpointSource open_source(const std::filesystem::path& path, const DeclaredShard& declared);

}  // namespace rankwise
