#pragma once

#include <filesystem>
#include <optional>

#include "common/weights/contents.h"

namespace rankwise {

/// A model's folder, with the training state that the Hugging Face Trainer, Accelerate, DeepSpeed
/// or ColossalAI left beside the weights. Nothing for a folder without weights.
std::optional<Contents> read_trainer_folder(const std::filesystem::path& folder);

}  // namespace rankwise
