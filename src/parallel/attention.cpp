#include "parallel/attention.h"

#include <limits>

#include "kernels/precision.h"

namespace rankwise {

at::Tensor Attention::operator()(const at::Tensor& query, const at::Tensor& key,
                                 const at::Tensor& value, const Microbatch& microbatch) const {
  const MicrobatchState& state = microbatch.state();
  const int64_t length = state.batch.rows_per_example;
  const auto by_head = [&](const at::Tensor& x) {  // [sequences, heads, length, head_dim]
    return for_matmul(x)
        .view({x.size(0) / length, length, x.size(1) / head_dim, head_dim})
        .transpose(1, 2);
  };
  const auto q = by_head(query);
  auto k = by_head(key);
  auto v = by_head(value);
  const int64_t queries_per_key = q.size(1) / k.size(1);
  const bool drops = dropout > 0 && state.training;

  at::Tensor mixed;
  if (!drops && window.value_or(length) >= length && query.size(0) > 0) {
    mixed = at::scaled_dot_product_attention(q, k, v, {}, 0, true, scale, queries_per_key > 1);
  } else {
    if (queries_per_key > 1) {
      k = k.repeat_interleave(queries_per_key, 1);
      v = v.repeat_interleave(queries_per_key, 1);
    }
    const auto seen = at::ones({length, length}, q.options().dtype(at::kBool))
                          .tril()
                          .triu(1 - window.value_or(length));
    const auto scores = at::matmul(q * scale, k.transpose(2, 3));
    auto weights = at::where(seen, scores, -std::numeric_limits<double>::infinity()).softmax(-1);
    if (drops) {
      const Shard shard = state.placement(state.mesh().inner, 1, length * length)
                              .shard({state.examples, heads * length * length}, state.position());
      weights = state.dropout(weights, shard, name, dropout);
    }
    mixed = at::matmul(weights, v);
  }
  return mixed.transpose(1, 2).reshape(query.sizes()).to(query.scalar_type());
}

}  // namespace rankwise
