#pragma once

#include <filesystem>
#include <string>

// Downloads and tokenizers are Python libraries: these functions run hub.py with the first
// interpreter that has them, and keep its results in $XDG_CACHE_HOME/rankwise. Any number of ranks
// may call them at once.
namespace rankwise {

/// A folder as it is, or the folder into which a hub model's config, tokenizer and weights have
/// been downloaded. A name keeps the revision that it first had while those files exist.
std::filesystem::path resolve_model(const std::string& folder_or_hub_name,
                                    bool with_weights = true);

/// True also for a tokenizer that `tokenize` refuses: such a model's text is never taken as bytes.
bool has_tokenizer(const std::filesystem::path& folder);

/// A .npy file of the text's ids, with no special tokens added. A BOM and CRLF change nothing.
std::filesystem::path tokenize(const std::filesystem::path& folder,
                               const std::filesystem::path& text_file);

}  // namespace rankwise
