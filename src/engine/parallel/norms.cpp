#include "engine/parallel/norms.h"

#include "common/base/fail.h"
#include "common/base/text.h"
#include "engine/kernels/differentiable.h"
#include "engine/kernels/norm.h"
#include "engine/kernels/precision.h"
#include "engine/parallel/builder.h"
#include "engine/parallel/matmul.h"
#include "engine/parallel/stream_ops.h"

namespace rankwise {
namespace {

/// From a matrix with a row for each normalized one to this rank's term of a gradient.
using SumOfTerms = std::function<at::Tensor(const at::Tensor&)>;

struct Norm {
  ParameterPtr weight;
  /// Null for RMSNorm.
  ParameterPtr bias;
  double eps;

  int64_t width() const { return weight->shape[0]; }

  at::Tensor fused(const at::Tensor& x, const MicrobatchState& state, const SumOfTerms& sum) const {
    return differentiable({x, weight->value}, [&] {
      const FusedNorm kernel(x, bias ? bias->value : at::Tensor(), eps);
      return Differentiated{{kernel.forward(weight->value)},
                            [=, *this, rank = &state.rank](const Tensors& gradients) {
                              const at::Tensor& dy = gradients[0];
                              const auto d = kernel.backward(weight->value, dy);
                              add_to_gradient(*rank, weight, sum(d.weight_terms));
                              if (bias) add_to_gradient(*rank, bias, sum(dy));
                              return Tensors{d.input};
                            }};
    })[0];
  }

  /// `mean` takes that of each row, wherever its features lie.
  at::Tensor composed(const at::Tensor& x, const auto& mean) const {
    auto input = widened(x);
    if (bias) input = input - mean(input);
    const auto unit = input * at::rsqrt(mean(input * input) + eps);
    const auto scales = widened(weight->value);
    return (bias ? at::addcmul(widened(bias->value), unit, scales) : unit * scales)
        .to(x.scalar_type());
  }

  /// On the stream.
  at::Tensor operator()(const at::Tensor& x, const Microbatch& microbatch) const {
    const MicrobatchState& state = microbatch.state();
    Rank* rank = &state.rank;
    const Side* stream = &state.mesh().stream;
    const bool has_whole_rows = stream->features.size == 1;
    if (has_whole_rows && (x.dim() == 0 || x.size(-1) != width())) {
      fail("{} got an input of shape {}. Give it rows of {} features.", printable(weight->name),
           x.sizes().vec(), width());
    }
    if (has_whole_rows && takes_fused_path(x)) {
      state.begin_use(weight, *stream, x.numel() / width());
      const auto sum = [=, rows = state.row_counts()](const at::Tensor& terms) {
        return sum_rows(rows_to_sum(*rank, *stream, rows.stream, terms), rows.leaf_rows);
      };
      return x.dim() == 2 ? fused(x, state, sum)
                          : fused(x.reshape({-1, width()}), state, sum).view(x.sizes());
    }
    if (has_whole_rows && bias) {
      return at::layer_norm(widened(x), {width()}, widened(weight->value), widened(bias->value),
                            eps)
          .to(x.scalar_type());
    }
    return composed(x, [&](const at::Tensor& values) {
      return sum_over_features(values.sum(-1, true), *rank) / width();
    });
  }
};

/// With same bits: over an example's tokens, then over the heads of all ranks, then over examples.
at::Tensor sum_over_heads(const at::Tensor& terms, int64_t heads, Rank& rank, LeafRows leaf_rows) {
  if (!leaf_rows) return sum_rows(terms);
  const int64_t head_dim = terms.size(1);
  const auto by_head = leaf_sums(terms.view({-1, heads * head_dim}), *leaf_rows);
  const int64_t examples = by_head.size(0);
  const auto head_major = by_head.view({examples, heads, head_dim}).transpose(0, 1).flatten(1);
  const auto by_example = sum_rows(head_major, 1);
  rank.sum(rank.mesh().inner.features, by_example);
  return sum_rows(by_example.view({examples, head_dim}), 1);
}

}  // namespace

Operation layer_norm(Builder& builder, const std::string& name, int64_t width, double eps) {
  return Norm{builder.declare_on_stream(name + ".weight", {width}, {.constant = 1}),
              builder.declare_on_stream(name + ".bias", {width}, {}), eps};
}

Operation rms_norm(Builder& builder, const std::string& name, int64_t width, double eps) {
  return Norm{builder.declare_on_stream(name + ".weight", {width}, {.constant = 1}), nullptr, eps};
}

Operation head_norm(Builder& builder, const std::string& name, int64_t head_dim, double eps) {
  // To this weight, other heads are what other tokens are: each adds a term to its gradient.
  Side side = builder.mesh().inner;
  side.tokens.push_back(side.features);
  const Norm norm{builder.declare(name + ".weight", {head_dim}, {}, side, {.constant = 1}), nullptr,
                  eps};
  return [=](const at::Tensor& x, const Microbatch& microbatch) {
    const MicrobatchState& state = microbatch.state();
    const int64_t heads = x.size(1) / head_dim;
    const auto rows = x.reshape({x.size(0) * heads, head_dim});
    if (!takes_fused_path(x)) {
      return norm.composed(rows, [](const at::Tensor& values) { return values.mean(1, true); })
          .view(x.sizes());
    }
    state.begin_use(norm.weight, state.mesh().inner, x.size(0));
    const auto sum = [=, rank = &state.rank,
                      leaf_rows = state.leaf_rows()](const at::Tensor& terms) {
      return sum_over_heads(terms, heads, *rank, leaf_rows);
    };
    return norm.fused(rows, state, sum).view(x.sizes());
  };
}

}  // namespace rankwise
