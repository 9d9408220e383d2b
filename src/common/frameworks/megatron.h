#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "common/weights/contents.h"

// What Megatron's checkpoints have in common, and its `torch_dist` format.
namespace rankwise {

inline constexpr std::string_view kMegatron = "Megatron";
/// The distributed optimizer starts each weight in a bucket at a multiple of this.
inline constexpr int64_t kMegatronAlignment = 64;

/// The folder of the iteration that `latest_checkpointed_iteration.txt` names, if that is there.
std::optional<std::filesystem::path> latest_megatron_iteration(const std::filesystem::path& folder);

/// The role of what Megatron saves beside the model, such as `iteration` or `args.lr`.
Role role_in_megatron(const std::string& name);

/// Whether these are the keys of `torch_dist`, in its folder or in a file made from one.
bool has_torch_dist_keys(const Contents& contents);

/// Gives each layer and expert its own tensors, and each weight its master. `common` is what older
/// versions keep in common.pt.
Contents from_torch_dist(Contents stored, Contents common);

}  // namespace rankwise
