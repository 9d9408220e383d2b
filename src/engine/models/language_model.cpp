#include "engine/models/language_model.h"

#include <fmt/ranges.h>

#include <map>
#include <ranges>

#include "engine/parallel/microbatch.h"

namespace rankwise {

std::string LanguageModel::name_in_file(const std::string& parameter) const {
  return parameter.starts_with("lm_head.") ? parameter : file_prefix + parameter;
}

LanguageModel language_model(const Config& config) {
  config.require("quantization_config", nullptr);
  config.require("pruned_heads", nlohmann::json::object());
  config.require("add_cross_attention", false);
  config.require("is_causal", true);
  const std::map<std::string, LanguageModel (*)(const Config&)> known = {
      {"gpt2", gpt2},       {"llama", llama}, {"mistral", mistral},
      {"mixtral", mixtral}, {"qwen2", qwen2}, {"qwen3", qwen3}};
  const auto found = known.find(config.text("model_type", ""));
  if (found != known.end()) return found->second(config);
  config.refuse("model_type", fmt::format("Rankwise implements only {}",
                                          fmt::join(std::views::keys(known), ", ")));
}

// It provokes the usual bugs: an odd vocabulary, tied weights and dropout. Its 24 heads split many
// ways.
Config built_in_config() {
  return {{{"model_type", "gpt2"},
           {"architectures", {"GPT2LMHeadModel"}},
           {"n_layer", 8},
           {"n_head", 24},
           {"n_embd", 144},
           {"n_positions", 256},
           {"vocab_size", 257},
           {"bos_token_id", 256},
           {"eos_token_id", 256}},
          "the built-in config"};
}

void add_head(LanguageModel& language_model, int64_t width, double init_std,
              const std::function<Operation(Builder&)>& make_norm) {
  Model& model = language_model.model;
  const int64_t vocabulary = language_model.vocabulary;
  model.head = [=, name = language_model.tied_to.value_or("lm_head")](Builder& builder) -> Layer {
    const Operation norm = make_norm(builder);
    const Operation head =
        expand(builder, name, width, {vocabulary}, {.bias = false, .init_std = init_std});
    return [=](const Tensors& inputs, const Microbatch& microbatch) {
      const auto logits = head(norm(inputs[0], microbatch), microbatch);
      microbatch.state().observe("lm_head", microbatch.state().mesh().inner, logits);
      return Tensors{logits};
    };
  };
  model.costs.back() += static_cast<double>(width * vocabulary);
  model.loss = [=](const Tensors& outputs, const Microbatch& microbatch) {
    return cross_entropy(outputs[0], microbatch.input("labels"), vocabulary, microbatch);
  };
  model.boundary = [=](const Microbatch& microbatch) {
    return std::vector<Shape>{microbatch.state().stream_shape(width)};
  };
}

}  // namespace rankwise
