// Matches the tensors of a Hugging Face folder with a model's parameters.
#include <ATen/ATen.h>

#include <regex>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/weights/hf_folder.h"
#include "common/weights/names.h"
#include "engine/models/language_model.h"
#include "engine/parallel/builder.h"
#include "engine/tensors/tensor_view.h"

namespace rankwise {
namespace {

using Views = std::map<std::string, TensorView>;

/// Rows `rows` of expert `index` of a tensor that stacks all experts.
TensorView expert_part(const TensorView& stacked, int64_t index, Range rows) {
  TensorView part = stacked.box({index, rows.begin, 0}, {rows.size(), stacked.shape[2]});
  part.strides.erase(part.strides.begin());
  return part;
}

/// Transformers may save Mixtral's experts as it holds them: stacked, with gate and up fused.
void unstack_experts(Views& views) {
  const std::regex stacked(
      R"((layers\.\d{1,6}\.)mlp\.(experts\.gate_up_proj|experts\.down_proj|gate\.weight))");
  for (const auto& [name, view] : Views(views)) {
    std::smatch match;
    if (!std::regex_match(name, match, stacked)) continue;
    const std::string block = match.str(1) + "block_sparse_moe.";
    if (match[2] == "gate.weight") {
      views[block + "gate.weight"] = view;
    } else if (view.shape.size() != 3 || view.numel() == 0) {
      continue;
    }
    for (int64_t e = 0; view.shape.size() == 3 && e < view.shape[0]; ++e) {
      const std::string expert = fmt::format("{}experts.{}.", block, e);
      const int64_t rows = view.shape[1];
      if (match[2] == "experts.down_proj") {
        views[expert + "w2.weight"] = expert_part(view, e, {0, rows});
      } else {
        views[expert + "w1.weight"] = expert_part(view, e, {0, rows / 2});
        views[expert + "w3.weight"] = expert_part(view, e, {rows / 2, rows});
      }
    }
    views.erase(name);
  }
}

Views by_base_name(const Views& stored, const std::string& where) {
  Views views;
  for (const auto& [name, view] : stored) {
    if (is_gpt2_mask(name) || name.ends_with(".rotary_emb.inv_freq")) continue;
    if (views.emplace(base_model_name(name), view).second) continue;
    fail("{} holds {} twice, under different prefixes. Keep one.", where,
         printable(base_model_name(name)));
  }
  unstack_experts(views);
  return views;
}

/// A tied weight may be stored under either name, or under both.
void merge_tied_head(Views& views, const std::string& embedding, const std::string& where) {
  const auto head = views.extract("lm_head.weight");
  if (!head) return;
  const auto [stored, is_new] = views.emplace(embedding, head.mapped());
  if (is_new || at::equal(tensor_of(stored->second), tensor_of(head.mapped()))) return;
  fail(
      "in {}, lm_head.weight differs from {}, but config.json ties them. Set tie_word_embeddings "
      "to false to use both.",
      where, embedding);
}

}  // namespace

void use_weights_of(const std::filesystem::path& folder, LanguageModel& language_model) {
  const Views stored = read_hf_weights(folder);
  if (stored.empty()) return;
  const std::string where = printable(folder.string());
  Views unused = by_base_name(stored, where);
  if (language_model.tied_to) {
    merge_tied_head(unused, base_model_name(*language_model.tied_to + ".weight"), where);
  }

  auto weights = std::make_shared<Views>();
  for (const ParameterPtr& parameter : whole_parameters(language_model.model)) {
    const std::string& name = parameter->name;
    const auto found = unused.extract(base_model_name(name));
    if (!found) {
      fail("{} has no tensor {}, which its config.json calls for. {}", where, name,
           name == "lm_head.weight" ? "Set tie_word_embeddings to true if the head is tied."
                                    : "Use the config and weights that were saved together.");
    }
    const TensorView& view = found.mapped();
    if (view.shape != parameter->shape || !is_floating(view.dtype)) {
      fail(
          "in {}, {} is {} of shape {}, but config.json calls for floats of shape {}. Use the "
          "config and weights that were saved together.",
          where, name, name_of(view.dtype), view.shape, parameter->shape);
    }
    weights->emplace(name, view);
  }
  if (!unused.empty()) {
    fail(
        "{} holds {} that config.json has no place for, such as {}. Use the config and weights "
        "of one causal language model.",
        where, counted(std::ssize(unused), "tensor"), printable(unused.begin()->first));
  }
  language_model.model.weights = [weights](const std::string& name) {
    return tensor_of(weights->at(name));
  };
}

}  // namespace rankwise
