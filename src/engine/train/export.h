#pragma once

#include <filesystem>

#include "engine/train/engine_core.h"
#include "engine/train/workload.h"

namespace rankwise {

/// Collective. Rank 0 writes the master weights, a few at a time, as a Hugging Face folder with
/// the model's config and tokenizer. An earlier `folder` is replaced only by a finished one.
void export_model(EngineCore& engine, const Workload& workload,
                  const std::filesystem::path& folder);

}  // namespace rankwise
