#pragma once

#include <functional>
#include <memory>
#include <string>

#include "rankwise/model.h"

namespace torch::nn {
class Module;
}

// Activations are matrices of tokens by features, of two kinds. The stream runs between layers.
// `expand` takes it to inner features, which tensor parallelism splits, and `contract` takes those
// back. Whatever works element by element is right on either, under every layout.
namespace rankwise {

using Operation = std::function<at::Tensor(const at::Tensor&, const Microbatch&)>;

/// Inner features, and how they may be split.
struct Features {
  int64_t size = 0;
  /// Features that stay together, such as an attention head's.
  int64_t unit = 1;
  /// Equal fused parts, such as query, key and value. A rank gets its share of each, end to end.
  int blocks = 1;
};

struct LinearOptions {
  bool bias = true;
  /// Stores the weight as [in, out], as GPT-2 does, and not as [out, in].
  bool input_major = false;
  double init_std = 0.02;
};

// Parameters are NAME.weight and NAME.bias. Layers of one name share them, also across stages.

Operation expand(Builder& builder, const std::string& name, int64_t width, Features inner,
                 const LinearOptions& options = {});
Operation contract(Builder& builder, const std::string& name, Features inner, int64_t width,
                   const LinearOptions& options = {});

Operation layer_norm(Builder& builder, const std::string& name, int64_t width, double eps = 1e-5);
Operation rms_norm(Builder& builder, const std::string& name, int64_t width, double eps = 1e-6);

/// Drops the same elements of the stream under every layout.
Operation dropout(const std::string& name, int64_t width, double probability);

struct EmbeddingOptions {
  double init_std = 0.02;
  /// Looking this id up sends no gradient to its row.
  std::optional<int64_t> padding_id;
};

/// From a microbatch's ids to the stream. An `expand` of the same name is a tied head.
Operation embedding(Builder& builder, const std::string& name, int64_t vocabulary, int64_t width,
                    const EmbeddingOptions& options = {});

/// The summed loss of inner `logits`, which are never gathered. Negative labels count for nothing.
at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& labels, int64_t vocabulary,
                         const Microbatch& microbatch);

/// Makes an ordinary module, with the same initial weights on every rank, and trains its
/// parameters as replicas named NAME.*. It must work on each row by itself.
void adopt(Builder& builder, const std::string& name,
           const std::function<std::shared_ptr<torch::nn::Module>()>& make);

/// A layer from a module of one input and one output:
/// `module_layer("fc", [] { return torch::nn::Linear(4, 8); })`.
template <typename Make>
LayerFactory module_layer(std::string name, Make make) {
  return [name = std::move(name), make](Builder& builder) -> Layer {
    const auto shared = [](const auto& made) {
      if constexpr (requires { made.ptr(); }) {
        return made.ptr();
      } else {
        return made;
      }
    };
    decltype(shared(make())) module;
    adopt(builder, name, [&] { return module = shared(make()); });
    return [name, module](const Tensors& inputs, const Microbatch& microbatch) {
      module->train(microbatch.training());
      const at::Tensor output = module->forward(inputs.at(0));
      microbatch.record(name, output);
      return Tensors{output};
    };
  };
}

}  // namespace rankwise
