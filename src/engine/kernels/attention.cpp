#include "engine/kernels/attention.h"

#include <limits>

#include "engine/kernels/differentiable.h"
#include "engine/kernels/parallel_for.h"
#include "engine/kernels/precision.h"
#include "engine/kernels/simd/attention_head.h"

namespace rankwise {
namespace {

bool sees_all_before(const AttentionPattern& pattern) {
  return !pattern.positions.defined() && pattern.window.value_or(pattern.length) >= pattern.length;
}

/// On the host, [sequences, length]: the first token that each sees.
at::Tensor first_seen(const AttentionPattern& pattern, int64_t sequences) {
  const int64_t length = pattern.length;
  const auto places = at::arange(length, at::kLong);
  auto before =
      pattern.positions.defined() ? pattern.positions.cpu().clamp_min(0).minimum(places) : places;
  if (pattern.window) before = before.clamp_max(*pattern.window - 1);
  return (places - before).contiguous().expand({sequences, length});
}

/// Booleans that broadcast to [sequences, heads, queries, keys].
at::Tensor seen_tokens(const AttentionPattern& pattern, at::Device device) {
  const int64_t length = pattern.length;
  auto seen = at::ones({length, length}, at::dtype(at::kBool).device(device))
                  .tril()
                  .triu(1 - pattern.window.value_or(length));
  if (!pattern.positions.defined()) return seen;
  const auto places = at::arange(length, at::dtype(at::kLong).device(device));
  const auto first = places - pattern.positions.to(device);
  return seen.logical_and(places >= first.view({first.size(0), 1, length, 1}));
}

at::Tensor by_aten(const Tensors& parts, const AttentionPattern& pattern) {
  const int64_t length = pattern.length;
  const auto by_head = [&](const at::Tensor& x) {  // [sequences, heads, length, head_dim]
    return x.view({x.size(0) / length, length, x.size(1) / pattern.head_dim, pattern.head_dim})
        .transpose(1, 2);
  };
  const auto q = by_head(parts[0]);
  const auto k = by_head(parts[1]);
  const auto v = by_head(parts[2]);
  const int64_t queries_per_key = q.size(1) / k.size(1);

  at::Tensor mixed;
  if (!pattern.kept.defined() && q.numel() > 0) {
    const bool is_causal = sees_all_before(pattern);
    const auto seen = is_causal ? std::nullopt : std::optional(seen_tokens(pattern, q.device()));
    mixed = at::scaled_dot_product_attention(q, k, v, seen, 0, is_causal, pattern.scale,
                                             queries_per_key > 1);
  } else {
    const auto seen = seen_tokens(pattern, q.device());
    const auto hidden = at::zeros_like(seen, q.options())
                            .masked_fill_(~seen, -std::numeric_limits<double>::infinity());
    const auto scores =
        at::matmul(q * pattern.scale, k.repeat_interleave(queries_per_key, 1).transpose(2, 3));
    auto weights = (scores + hidden).softmax(-1);
    if (pattern.kept.defined()) weights = weights * pattern.kept.view(weights.sizes());
    mixed = at::matmul(weights, v.repeat_interleave(queries_per_key, 1)) * pattern.kept_scale;
  }
  return mixed.transpose(1, 2).reshape(parts[0].sizes()).to(parts[0].scalar_type());
}

/// Runs the kernel on each head of each sequence.
class Heads {
 public:
  Heads(const Tensors& inputs, AttentionPattern pattern) : pattern_(std::move(pattern)) {
    for (const at::Tensor& input : inputs) inputs_.push_back(widened(input).contiguous());
    parts_ = three_of(inputs_);
    first_seen_ = first_seen(pattern_, parts_[0].size(0) / pattern_.length);
    if (pattern_.length > kLongestKept) return;
    const int64_t side = simd::padded_for_attention(pattern_.length);
    weights_ = at::empty({first_seen_.size(0) * parts_[0].size(1) / pattern_.head_dim, side, side});
  }

  at::Tensor forward() const {
    auto output = at::empty(parts_[0].sizes());
    for_each([&](const simd::AttentionHead& head, const auto& of_query, const auto& /*of_key*/) {
      simd::attend(head, of_query(output));
    });
    return output;
  }

  Tensors backward(const at::Tensor& gradient) const {
    const auto dy = widened(gradient).contiguous();
    Tensors results;
    for (const at::Tensor& input : inputs_) results.push_back(at::empty_like(input));
    const Tensors d = three_of(results);
    for_each([&](const simd::AttentionHead& head, const auto& of_query, const auto& of_key) {
      simd::attend_backward(head, of_query(dy), of_query(d[0]), of_key(d[1]), of_key(d[2]));
    });
    return results;
  }

 private:
  // The queries that share a key stay on one thread, since they add to its gradient.
  void for_each(const auto& visit) const {
    const int64_t length = pattern_.length;
    const int64_t heads = parts_[0].size(1) / pattern_.head_dim;
    const int64_t key_heads = parts_[1].size(1) / pattern_.head_dim;
    const int64_t group = heads / key_heads;
    parallel_for(
        first_seen_.size(0) * key_heads, 1 + kGrain / (length * length),
        [&](int64_t begin, int64_t end) {
          for (int64_t n = begin * group; n < end * group; ++n) {
            const auto rows_of = [&](const at::Tensor& x, int64_t head) {
              return simd::Rows{
                  x.data_ptr<float>() + n / heads * length * x.stride(0) + head * pattern_.head_dim,
                  x.stride(0)};
            };
            const auto of_query = [&](const at::Tensor& x) { return rows_of(x, n % heads); };
            const auto of_key = [&](const at::Tensor& x) { return rows_of(x, n % heads / group); };
            visit(simd::AttentionHead{.length = length,
                                      .width = pattern_.head_dim,
                                      .scale = static_cast<float>(pattern_.scale),
                                      .query = of_query(parts_[0]),
                                      .key = of_key(parts_[1]),
                                      .value = of_key(parts_[2]),
                                      .first_seen = first_seen_.data_ptr<int64_t>() +
                                                    n / heads * first_seen_.stride(0),
                                      .weights = weights_.defined() ? weights_.data_ptr<float>() +
                                                                          n * weights_.stride(0)
                                                                    : nullptr,
                                      .kept =
                                          pattern_.kept.defined()
                                              ? pattern_.kept.data_ptr<bool>() + n * length * length
                                              : nullptr,
                                      .kept_scale = static_cast<float>(pattern_.kept_scale),
                                      .is_first_of_key = n % group == 0},
                  of_query, of_key);
          }
        });
  }

  AttentionPattern pattern_;
  Tensors inputs_, parts_;
  at::Tensor first_seen_, weights_;
};

}  // namespace

Tensors three_of(const Tensors& inputs) {
  return inputs.size() == 1 ? inputs[0].tensor_split(3, 1) : inputs;
}

at::Tensor causal_attention(const Tensors& inputs, const AttentionPattern& pattern) {
  if (!takes_fused_path(inputs[0])) return by_aten(three_of(inputs), pattern);
  const at::ScalarType type = inputs[0].scalar_type();
  return differentiable(inputs, [&] {
    const Heads heads(inputs, pattern);
    return Differentiated{{heads.forward().to(type)}, [=](const Tensors& gradients) {
                            Tensors results = heads.backward(gradients[0]);
                            for (at::Tensor& result : results) result = result.to(type);
                            return results;
                          }};
  })[0];
}

}  // namespace rankwise
