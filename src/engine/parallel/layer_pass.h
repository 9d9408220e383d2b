#pragma once

#include "engine/parallel/boundary.h"
#include "engine/parallel/builder.h"
#include "engine/parallel/microbatch.h"

namespace rankwise {

/// One microbatch's way through one layer and back, with an autograd graph of its own.
class LayerPass {
 public:
  explicit LayerPass(Tensors inputs);

  /// With `will_recompute`, the graph is dropped, and `recompute` must come before `backward`.
  Tensors forward(const StageLayer& layer, const Microbatch& microbatch, bool will_recompute);
  /// Names what backward starts from: the layer's outputs, or the loss of those.
  void keep(const Tensors& outputs);
  void recompute(const StageLayer& layer, MicrobatchState state);

  /// One for each output that needs a gradient.
  const Descriptions& expected_gradients() const { return expected_; }
  /// Returns the gradients of the inputs that need one. With `puts_weights_off`, `finish_weights`
  /// must follow.
  Tensors backward(Tensors gradients, Rank& rank, bool puts_weights_off);
  void finish_weights();

 private:
  Tensors run(const StageLayer& layer, const Microbatch& microbatch) const;

  Tensors inputs_, outputs_;
  Descriptions expected_;
  /// For each output, whether the first forward pass said that it needs a gradient.
  std::vector<bool> needs_gradient_;
  bool will_recompute_ = false;
  WeightWork weight_work_;
};

}  // namespace rankwise
