#include <ATen/ATen.h>
#include <fmt/format.h>

#include <cmath>

#include "engine/models/block.h"
#include "engine/models/language_model.h"
#include "engine/parallel/attention.h"
#include "engine/parallel/builder.h"
#include "engine/parallel/stream_ops.h"

namespace rankwise {
namespace {

/// A size under GPT-2's own key or, with precedence as in transformers, under the common one.
int64_t size_of(const Config& config, const char* key, const char* alias, int64_t fallback,
                int64_t most) {
  return config.size(config.has(alias) ? alias : key, fallback, most);
}

struct Gpt2 {
  explicit Gpt2(const Config& c)
      : layers(size_of(c, "n_layer", "num_hidden_layers", 12, 1 << 14)),
        width(size_of(c, "n_embd", "hidden_size", 768, 1 << 20)),
        heads(size_of(c, "n_head", "num_attention_heads", 12, 1 << 20)),
        positions(size_of(c, "n_positions", "max_position_embeddings", 1024, 1 << 24)),
        hidden(c.size_or_derived("n_inner", 4 * width, 4 * width)),
        vocabulary(c.size("vocab_size", 50257)),
        eps(c.number("layer_norm_epsilon", 1e-5)),
        init_std(c.number("initializer_range", 0.02)),
        embedding_dropout(c.probability("embd_pdrop", 0.1)),
        attention_dropout(c.probability("attn_pdrop", 0.1)),
        residual_dropout(c.probability("resid_pdrop", 0.1)),
        scale_by_head_dim(c.flag("scale_attn_weights", true)),
        scale_by_layer(c.flag("scale_attn_by_inverse_layer_idx", false)),
        activation(c.activation("activation_function", "gelu_new")) {
    c.require("reorder_and_upcast_attn", false);
    if (width % heads != 0) {
      c.refuse("n_head", fmt::format("it must divide n_embd, which is {}", width));
    }
  }

  LinearOptions reading() const { return {.input_major = true, .init_std = init_std}; }
  /// What adds to the stream starts smaller, the more layers do.
  LinearOptions writing() const {
    return {.input_major = true,
            .init_std = init_std / std::sqrt(2.0 * static_cast<double>(layers))};
  }

  Layer stem(Builder& builder) const {
    const auto tokens = embedding(builder, "wte", vocabulary, width, {.init_std = init_std});
    const auto add_positions = position_embedding(builder, "wpe", positions, width, init_std);
    const Named drop{"drop", dropout("drop", width, embedding_dropout)};
    return [=](const Tensors& /*inputs*/, const Microbatch& microbatch) {
      const auto x = Named{"wte", tokens}(microbatch.input("tokens"), microbatch);
      return Tensors{drop(add_positions(x, microbatch), microbatch)};
    };
  }

  Named attention(Builder& builder, const std::string& name, int64_t layer) const {
    const int64_t head_dim = width / heads;
    const auto qkv = expand(builder, name + ".c_attn", width, {3 * width, head_dim, 3}, reading());
    const auto out = contract(builder, name + ".c_proj", {width, head_dim}, width, writing());
    const auto drop = dropout(name + ".resid_dropout", width, residual_dropout);
    const Attention attend{.name = name + ".attn_dropout",
                           .heads = heads,
                           .head_dim = head_dim,
                           .scale = (scale_by_head_dim ? 1 / std::sqrt(head_dim) : 1) /
                                    static_cast<double>(scale_by_layer ? layer + 1 : 1),
                           .dropout = attention_dropout};
    return {name, [=](const at::Tensor& x, const Microbatch& microbatch) {
              return drop(out(attend({qkv(x, microbatch)}, microbatch), microbatch), microbatch);
            }};
  }

  Named mlp(Builder& builder, const std::string& name) const {
    const auto up = expand(builder, name + ".c_fc", width, {hidden}, reading());
    const auto down = contract(builder, name + ".c_proj", {hidden}, width, writing());
    const auto drop = dropout(name + ".dropout", width, residual_dropout);
    return {name, [=, activate = activation](const at::Tensor& x, const Microbatch& microbatch) {
              return drop(down(activate(up(x, microbatch)), microbatch), microbatch);
            }};
  }

  Named norm(Builder& builder, const std::string& name) const {
    return {name, layer_norm(builder, name, width, eps)};
  }

  Layer block(Builder& builder, int64_t layer) const {
    const std::string name = fmt::format("h.{}", layer);
    return Block{name, norm(builder, name + ".ln_1"), attention(builder, name + ".attn", layer),
                 norm(builder, name + ".ln_2"), mlp(builder, name + ".mlp")};
  }

  double block_cost() const { return static_cast<double>(width * (4 * width + 2 * hidden)); }

  int64_t layers, width, heads, positions, hidden, vocabulary;
  double eps, init_std, embedding_dropout, attention_dropout, residual_dropout;
  bool scale_by_head_dim, scale_by_layer;
  Activation activation;
};

}  // namespace

LanguageModel gpt2(const Config& config) {
  const Gpt2 gpt(config);
  LanguageModel result{.config = config.json(),
                       .vocabulary = gpt.vocabulary,
                       .positions = gpt.positions,
                       .file_prefix = "transformer."};
  if (config.flag("tie_word_embeddings", true)) result.tied_to = "wte";
  result.block = {.width = gpt.width,
                  .hidden = gpt.hidden,
                  .heads = gpt.heads,
                  .key_heads = gpt.heads,
                  .head_dim = gpt.width / gpt.heads,
                  .drops_attention = gpt.attention_dropout > 0,
                  .drops_stream = gpt.residual_dropout > 0};
  result.model.heads = gpt.heads;
  result.model.stem = [gpt](Builder& builder) { return gpt.stem(builder); };
  for (int64_t i = 0; i < gpt.layers; ++i) {
    result.model.layers.emplace_back([gpt, i](Builder& builder) { return gpt.block(builder, i); });
  }
  result.model.costs.assign(gpt.layers, gpt.block_cost());
  add_head(result, gpt.width, gpt.init_std,
           [gpt](Builder& builder) { return gpt.norm(builder, "ln_f"); });
  return result;
}

}  // namespace rankwise
