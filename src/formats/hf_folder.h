#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "numeric/view.h"

namespace rankwise {

/// The weights of a Hugging Face folder, mapped, under their stored names. Empty for a folder
/// with no weight file of any kind; throws for one whose weights cannot be read.
std::map<std::string, TensorView> read_hf_weights(const std::filesystem::path& folder);

}  // namespace rankwise
