// The two ends of a language model. The vocabulary is split unevenly, so nothing is ever padded.
#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/sharding/shares.h"
#include "engine/kernels/differentiable.h"
#include "engine/kernels/precision.h"
#include "engine/kernels/product.h"
#include "engine/kernels/softmax.h"
#include "engine/parallel/linear.h"

namespace rankwise {
namespace {

/// The ids that fall in this rank's part of the vocabulary.
struct LocalIds {
  at::Tensor rows;
  at::Tensor local_ids;
};

LocalIds local_ids_in(const at::Tensor& ids, int64_t vocabulary, Axis axis, int rank) {
  if (ids.numel() > 0 && ids.max().item<int64_t>() >= vocabulary) {
    fail("the id {} is beyond the vocabulary of {}. Use the tokenizer that belongs to the model.",
         ids.max().item<int64_t>(), vocabulary);
  }
  const Range mine = share(vocabulary, axis.size, axis.coordinate(rank));
  const auto rows = at::nonzero((ids >= mine.begin) & (ids < mine.end)).squeeze(1);
  return {rows, ids.index_select(0, rows) - mine.begin};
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
  state.check_is_declared(table);
  Rank* rank = &state.rank;
  const Side* stream = &state.mesh().stream;
  Side gathered = *stream;
  std::erase(gathered.tokens, stream->exchange);
  const auto ids = ids_on(gathered, all_ids, state);
  if (ids.numel() > 0 && ids.min().item<int64_t>() < 0) {
    fail("{} got the id {}. Ids start at 0.", printable(table->name), ids.min().item<int64_t>());
  }
  const Shape rows = state.row_counts().stream;
  const auto local_ids_of = [&](const at::Tensor& some) {
    return local_ids_in(some, table->shape[0], stream->exchange, rank->index());
  };
  return differentiable({table->value}, [&] {
    const LocalIds local_ids = local_ids_of(ids);
    const LocalIds trained =
        padding_id ? local_ids_of(ids.masked_fill(ids == *padding_id, -1)) : local_ids;
    const auto weight = GatheredWeight(*rank, *table).value();
    const auto term = weight.new_zeros({ids.numel(), weight.size(1)});
    term.index_copy_(0, local_ids.rows, weight.index_select(0, local_ids.local_ids));
    return Differentiated{
        {sum_terms(*rank, *stream, rows, term)}, [=](const Tensors& gradients) {
          rank->for_weights([=] {
            const auto dy = gather_rows(*rank, *stream, rows, gradients[0]);
            GatheredWeight(*rank, *table).accumulate([&](const at::Tensor& gradient) {
              add_to_rows(gradient, trained.local_ids, widened(dy.index_select(0, trained.rows)));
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
    const auto scores = widened(logits);
    const auto peak = row_maxima(scores);
    group.all_reduce(peak, Reduction::Max);
    const auto [exponentials, row_sums] = shifted_exponentials(scores, peak);

    const LocalIds local_ids =
        local_ids_in(targets, vocabulary, inner.features, state.rank.index());
    const auto at_targets = local_ids.rows * scores.size(1) + local_ids.local_ids;
    const auto margins =
        scores.flatten().index_select(0, at_targets) - peak.index_select(0, local_ids.rows);
    const auto sums =
        at::stack({row_sums, at::zeros_like(peak).index_copy_(0, local_ids.rows, margins)});
    group.all_reduce(sums);

    const auto counts = targets >= 0;
    auto loss = at::where(counts, sums[0].log() - sums[1], 0).sum(at::kDouble);
    // Where the stream is split, the engine adds up all ranks' losses, so only one may report it.
    if (!state.mesh().stream_is_replicated() && group.rank() > 0) loss.zero_();

    const auto type = logits.scalar_type();
    return Differentiated{{loss}, [=, probabilities = exponentials](const Tensors& gradients) {
                            const auto weights = counts * gradients[0].to(sums.scalar_type());
                            probabilities.mul_((weights / sums[0]).unsqueeze(1));
                            probabilities.view(-1).index_add_(
                                0, at_targets, weights.index_select(0, local_ids.rows), -1);
                            return Tensors{probabilities.to(type)};
                          }};
  })[0];
}

}  // namespace rankwise
