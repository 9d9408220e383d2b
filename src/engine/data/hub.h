#pragma once

#include <filesystem>
#include <string>

namespace rankwise {

/// A folder as it is, or the snapshot of a hub model in Hugging Face's own cache. Only if that
/// lacks the config, the tokenizer or the weights are they downloaded, which needs Python.
std::filesystem::path resolve_model(const std::string& folder_or_hub_name,
                                    bool with_weights = true);

}  // namespace rankwise
