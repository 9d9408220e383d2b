// Llama, and Mixtral, which is Llama with experts in place of its MLP.
#include <ATen/ATen.h>
#include <fmt/format.h>

#include <cmath>

#include "engine/models/block.h"
#include "engine/models/language_model.h"
#include "engine/models/rotary.h"
#include "engine/parallel/attention.h"
#include "engine/parallel/experts.h"
#include "engine/parallel/linear.h"

namespace rankwise {
namespace {

/// Where transformers' defaults for the two differ.
struct Defaults {
  int64_t hidden;
  std::optional<int64_t> key_heads;
  double eps, theta;
};

struct Llama {
  Llama(const Config& c, const Defaults& defaults)
      : layers(c.size("num_hidden_layers", 32, 1 << 14)),
        width(c.size("hidden_size", 4096, 1 << 20)),
        hidden(c.size("intermediate_size", defaults.hidden)),
        vocabulary(c.size("vocab_size", 32000)),
        heads(c.size("num_attention_heads", 32, width)),
        key_heads(c.size("num_key_value_heads", defaults.key_heads.value_or(heads))),
        head_dim(c.size("head_dim", width / heads, 1 << 16)),
        eps(c.number("rms_norm_eps", defaults.eps)),
        init_std(c.number("initializer_range", 0.02)),
        attention_dropout(c.probability("attention_dropout", 0)),
        activation(c.activation("hidden_act", "silu")),
        rotary(c, head_dim, defaults.theta) {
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

  Named attention(Builder& builder, const std::string& name) const {
    const LinearOptions options{.bias = attention_bias, .init_std = init_std};
    const Features queries{heads * head_dim, head_dim};
    const Features keys{key_heads * head_dim, head_dim};
    const Linear qkv(
        builder, Linear::Direction::Expand, {width},
        {{name + ".q_proj", queries}, {name + ".k_proj", keys}, {name + ".v_proj", keys}}, options);
    const auto out = contract(builder, name + ".o_proj", queries, width, options);
    const Attention attend{name,  heads, head_dim, 1 / std::sqrt(head_dim), attention_dropout,
                           window};
    return {name, [=, turn = rotary](const at::Tensor& x, const Microbatch& microbatch) {
              const int64_t length = microbatch.state().batch.rows_per_example;
              const Tensors parts = qkv(x, microbatch);
              const Tensors turned{turn(parts[0], length), turn(parts[1], length), parts[2]};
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
                 attention(builder, name + ".self_attn"),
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
  std::optional<int64_t> padding_id, window;
  bool attention_bias = false, mlp_bias = false;
  int experts = 0, experts_per_token = 0;
};

LanguageModel assemble(const Config& config, const Llama& sizes) {
  const auto net = std::make_shared<const Llama>(sizes);
  LanguageModel result{.config = config.json(), .vocabulary = net->vocabulary};
  if (config.flag("tie_word_embeddings", false)) result.tied_to = "model.embed_tokens";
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

}  // namespace

LanguageModel llama(const Config& config) {
  config.require("sliding_window", nullptr);
  Llama net(config, {.hidden = 11008, .eps = 1e-6, .theta = 1e4});
  net.attention_bias = config.flag("attention_bias", false);
  net.mlp_bias = config.flag("mlp_bias", false);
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
  if (config.has("sliding_window")) net.window = config.size("sliding_window", {});
  return assemble(config, net);
}

}  // namespace rankwise
