#pragma once

#include <filesystem>
#include <optional>

#include "engine/data/corpus.h"
#include "engine/models/language_model.h"
#include "engine/train/settings.h"

namespace rankwise {

/// The architecture of `--model`, without downloading or reading weights.
LanguageModel open_architecture(const std::string& model);

/// That of `settings`, or the default. Throws unless it and the batch suit the model.
int64_t sequence_length(const Settings& settings, const LanguageModel& model);

/// The model and the data that settings name, both checked.
struct Workload {
  LanguageModel language_model;
  /// Of the model, unless it is the built-in one.
  std::optional<std::filesystem::path> folder;
  int64_t seq_len;
  Corpus corpus;
  /// What the user should know of the data.
  std::optional<std::string> note;
};

/// A resumed run needs no weights from the model's folder.
Workload open_workload(const Settings& settings, bool with_weights = true);

}  // namespace rankwise
