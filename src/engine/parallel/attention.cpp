#include "engine/parallel/attention.h"

#include "engine/kernels/attention.h"
#include "engine/kernels/precision.h"
#include "engine/parallel/builder.h"
#include "engine/parallel/shard_ops.h"

namespace rankwise {

at::Tensor Attention::operator()(const Tensors& inputs, const Microbatch& microbatch) const {
  const MicrobatchState& state = microbatch.state();
  if (state.mesh().context.size > 1) return ring_attention(*this, inputs, state);
  const int64_t length = state.batch.rows_per_example;
  AttentionPattern pattern{length, head_dim, scale, window, state.packed_positions()};
  if (dropout > 0 && state.training) {
    pattern.kept =
        state.dropout_mask(name, {state.examples, heads * length * length},
                           state.example_placement(state.mesh().inner, length * length), dropout);
    pattern.kept_scale = survivor_scale(dropout);
  }
  return causal_attention(inputs, pattern);
}

Operation head_norm(Builder& builder, const std::string& name, int64_t head_dim, double eps) {
  // To this weight, other heads are what other tokens are: each adds a term to its gradient.
  Side heads = builder.mesh().inner;
  heads.tokens.push_back(heads.features);
  const auto weight = builder.declare(name + ".weight", {head_dim}, {}, heads, {.constant = 1});
  return [=](const at::Tensor& x, const Microbatch& /*microbatch*/) {
    const auto input = widened(x).view({x.size(0), x.size(1) / head_dim, head_dim});
    const auto unit = input * at::rsqrt(input.square().mean(2, true) + eps);
    return (unit * widened(weight->value)).view(x.sizes()).to(x.scalar_type());
  };
}

}  // namespace rankwise
