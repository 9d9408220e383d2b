#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

namespace rankwise {

/// Up to this length our kernel keeps the weights for backward, and past it computes them again.
inline constexpr int64_t kLongestKept = 256;

struct AttentionPattern {
  int64_t length = 0;
  int64_t head_dim = 0;
  double scale = 1;
  /// How many tokens each sees, itself included, if not all before it.
  std::optional<int64_t> window;
  /// If defined, [sequences, length]: a token at position p of its document sees p before it.
  at::Tensor positions;
  /// If defined, booleans for [sequences, heads, length, length]: the weights that dropout keeps.
  at::Tensor kept;
  double kept_scale = 1;
};

/// Query, key and value, of `inputs` as `causal_attention` takes them.
std::vector<at::Tensor> three_of(const std::vector<at::Tensor>& inputs);

/// `inputs` are query, key and value, each [sequences * length, its heads * head_dim], or the
/// three side by side in one. The result is shaped as the query. Differentiable.
at::Tensor causal_attention(const std::vector<at::Tensor>& inputs, const AttentionPattern& pattern);

}  // namespace rankwise
