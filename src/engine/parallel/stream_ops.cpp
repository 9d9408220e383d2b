#include "engine/parallel/stream_ops.h"

#include "common/base/fail.h"
#include "common/base/text.h"
#include "engine/kernels/differentiable.h"
#include "engine/kernels/precision.h"
#include "engine/parallel/builder.h"
#include "engine/parallel/shard_ops.h"
#include "rankwise/layers.h"

namespace rankwise {
namespace {

at::Tensor mean_over_features(const at::Tensor& x, int64_t width, Rank& rank) {
  return sum_over_features(x.sum(1, true), rank) / width;
}

at::Tensor to_unit_rms(const at::Tensor& x, int64_t width, double eps, Rank& rank) {
  return x * at::rsqrt(mean_over_features(x * x, width, rank) + eps);
}

}  // namespace

at::Tensor sum_over_features(const at::Tensor& term, Rank& rank) {
  const Group& group = rank.group(rank.mesh().stream.features);
  if (group.size() == 1) return term;
  const auto summed = [group](const at::Tensor& own) {
    auto sum = own.clone(at::MemoryFormat::Contiguous);
    group.all_reduce(sum);
    return sum;
  };
  return conjugates(term, summed, summed);
}

at::Tensor stream_positions(const MicrobatchState& state) {
  const int64_t length = state.batch.rows_per_example;
  const auto all = state.batch.tensors.contains("positions")
                       ? Microbatch(state).input("positions").flatten()
                       : at::arange(state.own_examples().size() * length,
                                    at::dtype(at::kLong).device(state.rank.device()))
                             .remainder(length);
  return state.rows_on(state.mesh().stream, all);
}

Operation layer_norm(Builder& builder, const std::string& name, int64_t width, double eps) {
  const auto weight = builder.declare_on_stream(name + ".weight", {width}, {.constant = 1});
  const auto bias = builder.declare_on_stream(name + ".bias", {width}, {});
  return [=](const at::Tensor& x, const Microbatch& microbatch) {
    Rank& rank = microbatch.state().rank;
    const auto input = widened(x);
    if (rank.mesh().stream.features.size == 1) {
      return at::layer_norm(input, {width}, widened(weight->value), widened(bias->value), eps)
          .to(x.scalar_type());
    }
    const auto unit = to_unit_rms(input - mean_over_features(input, width, rank), width, eps, rank);
    return at::addcmul(widened(bias->value), unit, widened(weight->value)).to(x.scalar_type());
  };
}

Operation rms_norm(Builder& builder, const std::string& name, int64_t width, double eps) {
  const auto weight = builder.declare_on_stream(name + ".weight", {width}, {.constant = 1});
  return [=](const at::Tensor& x, const Microbatch& microbatch) {
    const auto unit = to_unit_rms(widened(x), width, eps, microbatch.state().rank);
    return (unit * widened(weight->value)).to(x.scalar_type());
  };
}

Operation dropout(const std::string& name, int64_t width, double probability) {
  if (!(probability >= 0 && probability <= 1)) {
    fail("the dropout {} has probability {}. Give one from 0 to 1.", printable(name), probability);
  }
  return [=](const at::Tensor& x, const Microbatch& microbatch) {
    if (probability == 0 || !microbatch.training()) return x;
    const MicrobatchState& state = microbatch.state();
    const Placement placement = state.placement(state.mesh().stream);
    const auto kept = state.dropout_mask(name, {state.whole_rows(), width}, placement, probability);
    return at::where(kept, x * survivor_scale(probability), 0);
  };
}

}  // namespace rankwise
