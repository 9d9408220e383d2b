#include "engine/parallel/attention.h"

#include "engine/kernels/attention.h"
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

}  // namespace rankwise
