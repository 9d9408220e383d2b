#pragma once

#include <array>
#include <filesystem>

namespace rankwise {

inline constexpr std::array kTokenizerFiles = {"tokenizer.json",
                                               "tokenizer_config.json",
                                               "vocab.json",
                                               "merges.txt",
                                               "vocab.txt",
                                               "added_tokens.json",
                                               "special_tokens_map.json",
                                               "tokenizer.model",
                                               "spiece.model",
                                               "chat_template.jinja"};

/// True also for a tokenizer that `tokenize` refuses: such a model's text is never taken as bytes.
bool has_tokenizer(const std::filesystem::path& folder);

/// A .npy file of the text's ids, with no special tokens added. A BOM and CRLF change nothing. It
/// is kept in $XDG_CACHE_HOME/rankwise, and any number of ranks may ask for it at once.
std::filesystem::path tokenize(const std::filesystem::path& folder,
                               const std::filesystem::path& text_file);

/// The same for a file of documents, as `Documents` reads them. Without a folder, ids are bytes.
std::filesystem::path tokenize_documents(const std::filesystem::path& folder,
                                         const std::filesystem::path& file);

}  // namespace rankwise
