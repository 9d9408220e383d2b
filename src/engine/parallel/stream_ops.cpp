#include "engine/parallel/stream_ops.h"

#include "common/base/fail.h"
#include "common/base/text.h"
#include "engine/kernels/differentiable.h"
#include "engine/kernels/precision.h"
#include "engine/parallel/builder.h"
#include "engine/parallel/matmul.h"
#include "engine/parallel/shard_ops.h"

namespace rankwise {
namespace {

/// Where each token of the microbatch stands in its sequence, or in its packed document.
at::Tensor positions_of(const MicrobatchState& state) {
  if (state.batch.tensors.contains("positions")) {
    return Microbatch(state).input("positions").flatten().to(at::kLong);
  }
  const int64_t length = state.batch.rows_per_example;
  return at::arange(state.own_examples().size() * length,
                    at::dtype(at::kLong).device(state.rank.device()))
      .remainder(length);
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

Operation position_embedding(Builder& builder, const std::string& name, int64_t positions,
                             int64_t width, double init_std) {
  const auto table =
      builder.declare_on_stream(name + ".weight", {positions, width}, {.std = init_std});
  return [=](const at::Tensor& x, const Microbatch& microbatch) {
    const MicrobatchState& state = microbatch.state();
    Rank* rank = &state.rank;
    const Side* stream = &state.mesh().stream;
    state.begin_use(table, *stream, x.size(0));
    const RowCounts rows = state.row_counts();
    const auto all = positions_of(state);
    const auto own = state.rows_on(*stream, all);
    return differentiable({x, table->value}, [&] {
      return Differentiated{{x + table->value.index_select(0, own)}, [=](const Tensors& gradients) {
                              rank->for_weights([=] {
                                add_to_rows(table->gradient, rank->mesh().same_bits ? all : own,
                                            rows_to_sum(*rank, *stream, rows.stream, gradients[0]),
                                            rows.leaf_rows);
                              });
                              return gradients;
                            }};
    })[0];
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
