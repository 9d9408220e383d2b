#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "common/weights/contents.h"

namespace rankwise {

/// The shard of `whole` that the user declares a rank's tensor of shape `local` to be, if any.
using DeclaredShard = std::function<std::optional<Shard>(const std::string& name, int rank,
                                                         const Shape& local, const Shape& whole)>;

/// Whether `folder` has Megatron's `mp_rank_*` folders.
bool has_megatron_ranks(const std::filesystem::path& folder);

/// Joins those. They do not say how a tensor is split, so that goes by `declared`, and then by the
/// names that Megatron gives its layers.
Contents read_megatron_ranks(const std::filesystem::path& folder, const DeclaredShard& declared);

}  // namespace rankwise
