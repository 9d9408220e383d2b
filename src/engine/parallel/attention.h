#pragma once

#include <optional>
#include <string>

#include "engine/parallel/microbatch.h"
#include "rankwise/layers.h"

namespace rankwise {

/// Causal attention. A rank holds whole heads and, but for context parallelism, whole sequences.
struct Attention {
  /// Names the dropout mask.
  std::string name;
  /// Of queries, in the whole model. Keys and values may have fewer.
  int64_t heads = 0;
  int64_t head_dim = 0;
  double scale = 1;
  double dropout = 0;
  /// How many tokens each sees, itself included, if not all.
  std::optional<int64_t> window;

  /// `inputs` are inner activations: query, key and value, or the three side by side in one.
  at::Tensor operator()(const Tensors& inputs, const Microbatch& microbatch) const;
};

/// `attention` where sequences are split over the context group. Keys and values go round it, and
/// each rank folds what it sees into a running softmax (Liu et al., arXiv 2310.01889).
at::Tensor ring_attention(const Attention& attention, const Tensors& inputs,
                          const MicrobatchState& state);

}  // namespace rankwise
