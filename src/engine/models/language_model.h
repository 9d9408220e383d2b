#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "engine/models/config.h"
#include "rankwise/layers.h"

namespace rankwise {

/// What `plan` must know of a transformer block, to count what it keeps and sends.
struct BlockSizes {
  int64_t width = 0, hidden = 0, heads = 0, key_heads = 0, head_dim = 0;
  /// Llama's kind has RMSNorm, a gated MLP and weights stored as [out, in]; GPT-2's does not.
  bool is_llama = false;
  bool has_head_norms = false;
  /// That of the last layer.
  std::optional<int64_t> window;
  bool drops_attention = false, drops_stream = false;
  /// 0 for a dense MLP.
  int experts_per_token = 0;
};

/// A causal language model. Its batches have "tokens" and "labels", both [sequences, length],
/// and "positions" if documents are packed.
struct LanguageModel {
  Model model;
  nlohmann::json config;
  int64_t vocabulary = 0;
  /// The longest sequence, if positions are learned.
  std::optional<int64_t> positions;
  /// The name of the embedding layer, if the head is tied to it.
  std::optional<std::string> tied_to;
  /// What transformers puts before the names of all parameters but the head's.
  std::string file_prefix;
  BlockSizes block;

  std::string name_in_file(const std::string& parameter) const;
};

/// The architecture that `config` names, with seeded random weights.
LanguageModel language_model(const Config& config);

/// The config of the model that is used when none is given.
Config built_in_config();

/// Makes `language_model` start from the weights in `folder`, if it has any. Throws unless they
/// are exactly those that the config describes.
void use_weights_of(const std::filesystem::path& folder, LanguageModel& language_model);

// For the architectures.

LanguageModel gpt2(const Config& config);
LanguageModel llama(const Config& config);
LanguageModel mistral(const Config& config);
LanguageModel mixtral(const Config& config);
LanguageModel qwen2(const Config& config);
LanguageModel qwen3(const Config& config);

/// Adds what all of them end with: the last norm, the head and the loss. The layers' costs must be
/// set, as the elements of the matrices that a token is multiplied by.
void add_head(LanguageModel& language_model, int64_t width, double init_std,
              const std::function<Operation(Builder&)>& make_norm);

}  // namespace rankwise
