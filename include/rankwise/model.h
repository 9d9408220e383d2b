#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "rankwise/placement.h"

namespace rankwise {

using Tensors = std::vector<at::Tensor>;

/// One step's data for the whole job. Every rank is given the same, and takes its own part.
struct Batch {
  /// Dimension 0 of each counts the examples.
  std::map<std::string, at::Tensor> tensors;
  /// The rows that one example fills in an activation: for a language model, its tokens.
  int64_t rows_per_example = 1;
  /// What the summed loss is divided by, such as the valid tokens. By default, the examples.
  std::optional<double> loss_terms;
};

struct MicrobatchState;

/// The examples that a layer is working on.
class Microbatch {
 public:
  explicit Microbatch(const MicrobatchState& state) : state_(&state) {}

  int index() const;
  /// Which of its stage's chunks is running.
  int chunk() const;
  bool training() const;

  /// This microbatch's examples of a batch tensor, on any stage. Floats are in the working dtype.
  at::Tensor input(const std::string& name) const;
  /// The same, cut as the activations between layers are under this layout.
  at::Tensor local_input(const std::string& name) const;

  /// Shows `verify` an activation between layers. It costs nothing in training.
  void record(const std::string& name, const at::Tensor& activation) const;

  /// For the library's own layers.
  const MicrobatchState& state() const { return *state_; }

 private:
  const MicrobatchState* state_;
};

/// Collects the parameters of one rank's layers; see rankwise/layers.h.
class Builder;

/// Under `zero` 2 and 3, `recompute`, `reduce_in_backward` and `same_bits`, each layer has an
/// autograd graph of its own. It may then use only its inputs, the batch and the parameters that
/// its factory declared.
using Layer = std::function<Tensors(const Tensors& inputs, const Microbatch&)>;
/// Called only on the ranks that hold the layer.
using LayerFactory = std::function<Layer(Builder&)>;

/// What a model computes, for any layout.
struct Model {
  /// The batch tensors that the first layer is given, through `local_input`.
  std::vector<std::string> inputs;
  /// Optional; runs before the first layer, on its stage.
  LayerFactory stem;
  /// What a pipeline deals out to its stages.
  std::vector<LayerFactory> layers;
  /// Optional; runs after the last layer, on its stage.
  LayerFactory head;
  /// The loss of the outputs that this rank holds: their sum, never their mean.
  std::function<at::Tensor(const Tensors& outputs, const Microbatch&)> loss;

  /// Optional: the local shapes that pass between stages, which are otherwise sent ahead.
  std::function<std::vector<Shape>(const Microbatch&)> boundary;
  /// Optional: a parameter's whole initial value, or an undefined tensor to keep its seeded one.
  /// A rank reads only its shard, so this may return a mapped file.
  std::function<at::Tensor(const std::string& name)> weights;

  /// Optional: the relative work of each layer, by which `balance=1` deals them out. Count the stem
  /// with the first and the head with the last.
  std::vector<double> costs;

  /// The key-value heads that tensor parallelism must divide, if there is attention.
  std::optional<int> heads;
  int experts = 0;
};

}  // namespace rankwise
