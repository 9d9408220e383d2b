// Llama, and the models that are Llama but for a few differences.
#include <ATen/ATen.h>
#include <fmt/format.h>

#include <cmath>

#include "engine/models/block.h"
#include "engine/models/language_model.h"
#include "engine/models/rotary.h"
#include "engine/parallel/attention.h"
#include "engine/parallel/experts.h"
#include "engine/parallel/linear.h"
#include "engine/parallel/norms.h"

namespace rankwise {
namespace {

/// Those of transformers' defaults that differ within the family, as they are for Llama.
struct Defaults {
  int64_t hidden = 11008, vocabulary = 32000;
  std::optional<int64_t> key_heads, head_dim;
  double eps = 1e-6, theta = 1e4;
};

struct Llama {
  Llama(const Config& c, const Defaults& defaults)
      : layers(c.size("num_hidden_layers", 32, 1 << 14)),
        width(c.size("hidden_size", 4096, 1 << 20)),
        hidden(c.size("intermediate_size", defaults.hidden)),
        vocabulary(c.size("vocab_size", defaults.vocabulary)),
        heads(c.size("num_attention_heads", 32, width)),
        key_heads(
            c.size_or_derived("num_key_value_heads", defaults.key_heads.value_or(heads), heads)),
        head_dim(c.size_or_derived("head_dim", defaults.head_dim.value_or(width / heads),
                                   width / heads, 1 << 16)),
        eps(c.number("rms_norm_eps", defaults.eps)),
        init_std(c.number("initializer_range", 0.02)),
        attention_dropout(c.probability("attention_dropout", 0)),
        activation(c.activation("hidden_act", "silu")),
        rotary(c, head_dim, defaults.theta),
        windows(layers) {
    if (heads % key_heads != 0) {
      c.refuse("num_key_value_heads", fmt::format("it must divide the {} attention heads", heads));
    }
    if (!c.has("pad_token_id")) return;
    const auto& id = c.json()["pad_token_id"];
    if (!id.is_number_integer() || id < -vocabulary || id >= vocabulary) {
      c.refuse("pad_token_id", "it must be an id of the vocabulary, or null");
    }
    padding_id = (id.get<int64_t>() + vocabulary) % vocabulary;
  }

  Layer stem(Builder& builder) const {
    const std::string name = "model.embed_tokens";
    const Named tokens{name, embedding(builder, name, vocabulary, width, {init_std, padding_id})};
    return [=](const Tensors& /*inputs*/, const Microbatch& microbatch) {
      return Tensors{tokens(microbatch.input("tokens"), microbatch)};
    };
  }

  /// What queries or keys pass through, before they meet.
  Operation prepare(Builder& builder, const std::string& norm_name) const {
    const Operation norm = has_head_norms ? head_norm(builder, norm_name, head_dim, eps) : nullptr;
    return [=, turn = rotary](const at::Tensor& x, const Microbatch& microbatch) {
      return turn(norm ? norm(x, microbatch) : x, microbatch.state().inner_positions());
    };
  }

  Named attention(Builder& builder, const std::string& name, int64_t layer) const {
    const Features queries{heads * head_dim, head_dim};
    const Features keys{key_heads * head_dim, head_dim};
    const Linear qkv(
        builder, Linear::Direction::Expand, {width},
        {{name + ".q_proj", queries}, {name + ".k_proj", keys}, {name + ".v_proj", keys}},
        {.bias = qkv_bias, .init_std = init_std});
    const Operation query = prepare(builder, name + ".q_norm");
    const Operation key = prepare(builder, name + ".k_norm");
    const auto out = contract(builder, name + ".o_proj", queries, width,
                              {.bias = output_bias, .init_std = init_std});
    const Attention attend{
        name, heads, head_dim, 1 / std::sqrt(head_dim), attention_dropout, windows[layer]};
    return {name, [=](const at::Tensor& x, const Microbatch& microbatch) {
              const Tensors parts = qkv(x, microbatch);
              const Tensors turned{query(parts[0], microbatch), key(parts[1], microbatch),
                                   parts[2]};
              return out(attend(turned, microbatch), microbatch);
            }};
  }

  Expert gated_mlp(Builder& builder, const std::string& gate, const std::string& up,
                   const std::string& down) const {
    const LinearOptions options{.bias = mlp_bias, .init_std = init_std};
    const Linear in(builder, Linear::Direction::Expand, {width}, {{gate, {hidden}}, {up, {hidden}}},
                    options);
    const Linear out(builder, Linear::Direction::Contract, {hidden}, {{down, {width}}}, options);
    return [=, activate = activation](const at::Tensor& x, Rank& rank, const RowCounts& rows) {
      const Tensors parts = in(x, rank, rows);
      return out(activate(parts[0]) * parts[1], rank, rows)[0];
    };
  }

  Named dense_mlp(Builder& builder, const std::string& name) const {
    const Expert mlp =
        gated_mlp(builder, name + ".gate_proj", name + ".up_proj", name + ".down_proj");
    return {name, [=](const at::Tensor& x, const Microbatch& microbatch) {
              return mlp(x, microbatch.state().rank, microbatch.state().row_counts());
            }};
  }

  Named sparse_mlp(Builder& builder, const std::string& name) const {
    const auto expert = [&](int index) {
      const std::string prefix = fmt::format("{}.experts.{}.", name, index);
      return gated_mlp(builder, prefix + "w1", prefix + "w3", prefix + "w2");
    };
    return {name, MixtureOfExperts(builder, name + ".gate",
                                   {width, experts, experts_per_token, init_std}, expert)};
  }

  Named norm(Builder& builder, const std::string& name) const {
    return {name, rms_norm(builder, name, width, eps)};
  }

  Layer block(Builder& builder, int64_t layer) const {
    const std::string name = fmt::format("model.layers.{}", layer);
    return Block{name, norm(builder, name + ".input_layernorm"),
                 attention(builder, name + ".self_attn", layer),
                 norm(builder, name + ".post_attention_layernorm"),
                 experts > 0 ? sparse_mlp(builder, name + ".block_sparse_moe")
                             : dense_mlp(builder, name + ".mlp")};
  }

  double block_cost() const {
    const int64_t features =
        2 * (heads + key_heads) * head_dim + 3 * hidden * std::max(1, experts_per_token);
    return static_cast<double>(width) * static_cast<double>(features);
  }

  int64_t layers, width, hidden, vocabulary, heads, key_heads, head_dim;
  double eps, init_std, attention_dropout;
  Activation activation;
  Rotary rotary;
  /// For each layer.
  std::vector<std::optional<int64_t>> windows;
  std::optional<int64_t> padding_id;
  bool qkv_bias = false, output_bias = false, mlp_bias = false, has_head_norms = false;
  int experts = 0, experts_per_token = 0;
};

LanguageModel assemble(const Config& config, const Llama& sizes) {
  const auto net = std::make_shared<const Llama>(sizes);
  LanguageModel result{.config = config.json(), .vocabulary = net->vocabulary};
  if (config.flag("tie_word_embeddings", false)) result.tied_to = "model.embed_tokens";
  result.block = {.width = net->width,
                  .hidden = net->hidden,
                  .heads = net->heads,
                  .key_heads = net->key_heads,
                  .head_dim = net->head_dim,
                  .is_llama = true,
                  .has_head_norms = net->has_head_norms,
                  .window = net->windows.back(),
                  .drops_attention = net->attention_dropout > 0,
                  .experts_per_token = net->experts_per_token};
  result.model.heads = net->key_heads;
  result.model.experts = net->experts;
  result.model.stem = [net](Builder& builder) { return net->stem(builder); };
  for (int64_t i = 0; i < net->layers; ++i) {
    result.model.layers.emplace_back([net, i](Builder& builder) { return net->block(builder, i); });
  }
  result.model.costs.assign(net->layers, net->block_cost());
  add_head(result, net->width, net->init_std,
           [net](Builder& builder) { return net->norm(builder, "model.norm"); });
  return result;
}

/// Null stands for none.
std::optional<int64_t> sliding_window(const Config& config, std::optional<int64_t> fallback) {
  if (config.has("sliding_window")) return config.size("sliding_window", {});
  return config.json().contains("sliding_window") ? std::nullopt : fallback;
}

/// Its later layers may have a window.
Llama qwen(const Config& config, std::optional<int64_t> head_dim) {
  Llama net(config, {.hidden = 22016, .vocabulary = 151936, .key_heads = 32, .head_dim = head_dim});
  const auto window =
      config.flag("use_sliding_window", false) ? sliding_window(config, 4096) : std::nullopt;
  if (!config.has("layer_types")) {
    const double first = window ? config.number("max_window_layers", 28) : 0;
    for (int64_t i = 0; i < net.layers; ++i) {
      if (static_cast<double>(i) >= first) net.windows[i] = window;
    }
    return net;
  }
  const auto& types = config.json()["layer_types"];
  const auto is_known = [&](const auto& type) {
    return type == "full_attention" || (window && type == "sliding_attention");
  };
  if (!types.is_array() || std::ssize(types) != net.layers ||
      !std::ranges::all_of(types, is_known)) {
    config.refuse(
        "layer_types",
        "it must give each layer full_attention or, with use_sliding_window, sliding_attention");
  }
  for (int64_t i = 0; i < net.layers; ++i) {
    if (types[i] == "sliding_attention") net.windows[i] = window;
  }
  return net;
}

}  // namespace

LanguageModel llama(const Config& config) {
  config.require("sliding_window", nullptr);
  Llama net(config, {});
  net.qkv_bias = net.output_bias = config.flag("attention_bias", false);
  net.mlp_bias = config.flag("mlp_bias", false);
  return assemble(config, net);
}

LanguageModel mistral(const Config& config) {
  config.require("layer_types", nullptr);
  Llama net(config, {.hidden = 14336, .key_heads = 8});
  std::ranges::fill(net.windows, sliding_window(config, 4096));
  return assemble(config, net);
}

LanguageModel qwen2(const Config& config) {
  Llama net = qwen(config, {});
  net.qkv_bias = true;
  return assemble(config, net);
}

LanguageModel qwen3(const Config& config) {
  Llama net = qwen(config, 128);
  net.qkv_bias = net.output_bias = config.flag("attention_bias", false);
  net.has_head_norms = true;
  return assemble(config, net);
}

LanguageModel mixtral(const Config& config) {
  config.require("output_router_logits",
                 false);  // its auxiliary loss does not split over microbatches
  config.require("router_jitter_noise", 0);
  Llama net(config, {.hidden = 14336, .key_heads = 8, .eps = 1e-5, .theta = 1e6});
  net.experts = static_cast<int>(
      config.size(config.has("num_experts") ? "num_experts" : "num_local_experts", 8, 1 << 12));
  net.experts_per_token =
      static_cast<int>(config.size("num_experts_per_tok", std::min(2, net.experts), net.experts));
  std::ranges::fill(net.windows, sliding_window(config, {}));
  return assemble(config, net);
}

}  // namespace rankwise
