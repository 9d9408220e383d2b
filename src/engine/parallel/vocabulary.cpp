// The two ends of a language model. The vocabulary is split unevenly, so nothing is ever padded.
#include "common/base/fail.h"
#include "common/base/text.h"
#include "engine/kernels/differentiable.h"
#include "engine/kernels/precision.h"
#include "engine/kernels/softmax.h"
#include "engine/parallel/linear.h"

namespace rankwise {
namespace {

/// The places of `ids` in this rank's part of the vocabulary, or -1 for those that are elsewhere.
at::Tensor local_ids_in(const at::Tensor& ids, int64_t vocabulary, Axis axis, const Rank& rank) {
  if (ids.numel() > 0 && ids.max().item<int64_t>() >= vocabulary) {
    fail("the id {} is beyond the vocabulary of {}. Use the tokenizer that belongs to the model.",
         ids.max().item<int64_t>(), vocabulary);
  }
  const Placement placement{{{.axis = axis, .halves = rank.mesh().same_bits}}};
  const auto ranges = placement.shard({vocabulary}, rank.index()).ranges[0];
  const Range mine = ranges.empty() ? Range{} : ranges.front();
  return at::where((ids >= mine.begin) & (ids < mine.end), ids - mine.begin, -1);
}

/// The rows that have a local id, and those ids.
std::pair<at::Tensor, at::Tensor> found_among(const at::Tensor& local_ids) {
  const auto rows = at::nonzero(local_ids >= 0).squeeze(1);
  return {rows, local_ids.index_select(0, rows)};
}

/// The entries of a microbatch's `ids` for the tokens that this rank has on `side`.
at::Tensor ids_on(const Side& side, const at::Tensor& ids, const MicrobatchState& state) {
  if (const int64_t tokens = state.own_examples().size() * state.batch.rows_per_example;
      ids.numel() != tokens) {
    fail("got {} ids for {} rows. Set Batch::rows_per_example to the sequence length.", ids.numel(),
         tokens);
  }
  return state.rows_on(side, ids.flatten()).to(at::kLong);
}

// A lookup is a product with one-hot rows, which every rank can write down for all tokens. So each
// looks up its part of the vocabulary for the tokens of its whole exchange group, and they sum.
at::Tensor look_up(const ParameterPtr& table, const at::Tensor& all_ids,
                   std::optional<int64_t> padding_id, const MicrobatchState& state) {
  Rank* rank = &state.rank;
  const Side* stream = &state.mesh().stream;
  state.begin_use(table, *stream, state.row_count(*stream));
  Side gathered = *stream;
  std::erase(gathered.tokens, stream->exchange);
  const auto ids = ids_on(gathered, all_ids, state);
  if (ids.numel() > 0 && ids.min().item<int64_t>() < 0) {
    fail("{} got the id {}. Ids start at 0.", printable(table->name), ids.min().item<int64_t>());
  }
  const Shape rows = state.row_counts().stream;
  const LeafRows leaf_rows = state.leaf_rows();
  return differentiable({table->value}, [&] {
    const auto local_ids = local_ids_in(ids, table->shape[0], stream->exchange, *rank);
    const auto trained = padding_id ? local_ids.masked_fill(ids == *padding_id, -1) : local_ids;
    const auto [found_rows, found_ids] = found_among(local_ids);
    const auto weight = GatheredWeight(*rank, *table).value();
    // Adding minus zero changes nothing, not even a zero's sign.
    const auto term = weight.new_full({ids.numel(), weight.size(1)}, -0.0);
    term.index_copy_(0, found_rows, weight.index_select(0, found_ids));
    return Differentiated{
        {sum_terms(*rank, *stream, rows, term)}, [=](const Tensors& gradients) {
          rank->for_weights([=] {
            const auto dy = gather_rows(*rank, *stream, rows, gradients[0]);
            GatheredWeight(*rank, *table).accumulate([&](const at::Tensor& gradient) {
              add_to_rows(gradient, trained, dy, leaf_rows);
            });
          });
          return Tensors{};
        }};
  })[0];
}

}  // namespace

Operation embedding(Builder& builder, const std::string& name, int64_t vocabulary, int64_t width,
                    const EmbeddingOptions& options) {
  const Linear head(builder, Linear::Direction::Expand, {width}, {{name, {vocabulary}}},
                    {.bias = false, .init_std = options.init_std});
  return
      [table = head.matrix().weight, options](const at::Tensor& ids, const Microbatch& microbatch) {
        return look_up(table, ids, options.padding_id, microbatch.state());
      };
}

at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& labels, int64_t vocabulary,
                         const Microbatch& microbatch) {
  const MicrobatchState& state = microbatch.state();
  const Side& inner = state.mesh().inner;
  const Group& group = state.rank.group(inner.features);
  const auto targets = ids_on(inner, labels, state);
  return differentiable({logits}, [&] {
    const auto peak = row_maxima(logits);
    group.all_reduce(peak, Reduction::Max);
    const auto [exponentials, row_sums] =
        shifted_exponentials(logits, peak, inner.leaves.value_or(1));

    const auto [rows, columns] =
        found_among(local_ids_in(targets, vocabulary, inner.features, state.rank));
    const auto at_targets = rows * logits.size(1) + columns;
    const auto margins =
        widened(logits.flatten().index_select(0, at_targets)) - peak.index_select(0, rows);
    const auto sums = at::stack({row_sums, at::zeros_like(peak).index_copy_(0, rows, margins)});
    state.rank.sum(inner.features, sums);

    const auto counts = targets >= 0;
    auto loss = summed_loss(sums[0], sums[1], counts, state.leaf_rows());
    // Where the stream is split, the engine adds up all ranks' losses, so only one may report it.
    if (!state.mesh().stream_is_replicated() && group.rank() > 0) loss.zero_();

    const auto type = logits.scalar_type();
    return Differentiated{
        {loss}, [=, unscaled = exponentials, found = rows](const Tensors& gradients) {
          const auto weights = counts * gradients[0].to(sums.scalar_type());
          unscaled.view(-1).index_add_(0, at_targets, sums[0].index_select(0, found), -1);
          return Tensors{scaled_rows(unscaled, weights / sums[0], type)};
        }};
  })[0];
}

}  // namespace rankwise
