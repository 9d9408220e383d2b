#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/numeric/view.h"
#include "common/weights/contents.h"

namespace rankwise {

/// Whether `read_hf_folder` has files to read.
bool has_hf_weights(const std::filesystem::path& folder);

/// What the weight files of a Hugging Face folder hold. Nothing for a folder with no weight file
/// of any kind; throws for one whose weights cannot be read. The caller reads the files in `taken`.
std::optional<Contents> read_hf_folder(const std::filesystem::path& folder,
                                       const std::vector<std::string>& taken = {});

/// What the shards that an index names hold.
Contents read_hf_index(const std::filesystem::path& index);

/// The tensors of `read_hf_folder`, mapped, under their stored names; empty where it has nothing.
std::map<std::string, TensorView> read_hf_weights(const std::filesystem::path& folder);

}  // namespace rankwise
