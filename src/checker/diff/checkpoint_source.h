#pragma once

#include <filesystem>
#include <optional>

#include "common/weights/contents.h"

namespace rankwise {

/// One side of a comparison of checkpoints.
struct CheckpointSource {
  Contents contents;
  /// Rankwise saved it in the course of training, so it holds the optimizer's state too.
  bool from_training = false;
  /// What config.json says, if there is one: whether the output head is the embedding,
  std::optional<bool> ties_head;
  /// and whether the model has a head.
  bool has_head = false;
};

/// Opens a file or folder of any format that holds weights.
CheckpointSource open_source(const std::filesystem::path& path);

}  // namespace rankwise
