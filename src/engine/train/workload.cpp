#include "engine/train/workload.h"

#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/json_file.h"
#include "common/files/output_file.h"
#include "common/files/text_file.h"
#include "engine/data/built_in_text.h"
#include "engine/data/documents.h"
#include "engine/data/hub.h"
#include "engine/data/tokenizer.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostTokensInBatch = int64_t{1} << 28;

LanguageModel architecture_in(const std::optional<fs::path>& folder) {
  if (!folder) return language_model(built_in_config());
  const fs::path file = *folder / "config.json";
  return language_model({read_json(file), file.string()});
}

std::optional<fs::path> folder_of(const std::string& model, bool with_weights) {
  return model.empty() ? std::nullopt : std::optional(resolve_model(model, with_weights));
}

std::string with_unix_line_ends(const std::string& text) {
  std::string result;
  result.reserve(text.size());
  for (const char letter : text) {
    if (letter == '\n' && result.ends_with('\r')) result.pop_back();
    result += letter;
  }
  return result;
}

fs::path tokenize_built_in_text(const fs::path& folder) {
  std::string name = fs::temp_directory_path() / "rankwise-text-XXXXXX";
  close(mkstemp(name.data()));
  const auto removal = c10::make_scope_exit([&] { unlink(name.c_str()); });
  write_file(name, kBuiltInText, Durability::Cached);
  return tokenize(folder, name);
}

TokenStream::Tokens tokens_of(const Settings& settings, const std::optional<fs::path>& folder) {
  const bool tokenized = folder && has_tokenizer(*folder);
  if (settings.data.empty()) {
    if (!tokenized) return std::string(kBuiltInText);
    return TokenFile(tokenize_built_in_text(*folder));
  }
  if (settings.token_width) {
    return TokenFile(settings.data,
                     static_cast<int>(std::clamp<int64_t>(*settings.token_width, -1, 1024)));
  }
  if (TokenFile::holds_tokens(settings.data)) return TokenFile(settings.data);
  if (tokenized) return TokenFile(tokenize(*folder, settings.data));
  const std::string text = read_text(settings.data);
  if (is_wide_text(text)) {
    fail(
        "{} is UTF-16 or UTF-32, and a model without a tokenizer trains on bytes: save it as UTF-8",
        printable(settings.data));
  }
  return with_unix_line_ends(text);
}

}  // namespace

int64_t sequence_length(const Settings& settings, const LanguageModel& model) {
  const int64_t longest = model.positions.value_or(1 << 24);
  const int64_t length = settings.seq_len.value_or(std::min<int64_t>(64, longest));
  if (length < 1 || length > longest) {
    fail(
        "seq-len is {}, and the model has positions for 1 to {} tokens. Give a length in that "
        "range.",
        length, longest);
  }
  if (settings.batch < 1 || settings.batch > kMostTokensInBatch / length) {
    fail("batch is {}. Give from 1 to {} sequences of this length.", settings.batch,
         with_commas(kMostTokensInBatch / length));
  }
  return length;
}

LanguageModel open_architecture(const std::string& model) {
  return architecture_in(folder_of(model, false));
}

Workload open_workload(const Settings& settings, bool with_weights) {
  const auto folder = folder_of(settings.model, with_weights);
  LanguageModel model = architecture_in(folder);
  if (folder && with_weights) use_weights_of(*folder, model);

  CorpusOptions options{.vocabulary = model.vocabulary,
                        .seq_len = sequence_length(settings, model),
                        .holdout = settings.holdout,
                        .ignore_token = settings.ignore_token};
  if (!settings.no_shuffle) options.shuffle_seed = settings.seed;
  // The built-in example has uneven token counts, which show a mean of means.
  if (!folder && settings.data.empty() && !options.ignore_token) options.ignore_token = '\n';

  std::shared_ptr<const Sequences> sequences;
  std::optional<std::string> note;
  if (!settings.token_width && holds_documents(settings.data)) {
    const fs::path tokenizer = folder && has_tokenizer(*folder) ? *folder : fs::path();
    const auto documents = std::make_shared<Documents>(
        TokenFile(tokenize_documents(tokenizer, settings.data)), options.seq_len);
    note = documents->note();
    sequences = documents;
  } else {
    sequences = std::make_shared<TokenStream>(tokens_of(settings, folder), options.seq_len);
  }
  Corpus corpus(sequences, settings.data.empty() ? "the built-in text" : settings.data, options);
  return {std::move(model), folder, options.seq_len, std::move(corpus), note};
}

}  // namespace rankwise
