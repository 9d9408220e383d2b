#include <limits>

#include "common/sharding/shares.h"
#include "engine/kernels/attention.h"
#include "engine/kernels/differentiable.h"
#include "engine/kernels/precision.h"
#include "engine/parallel/attention.h"
#include "engine/parallel/shard_ops.h"

namespace rankwise {
namespace {

/// Scores exist for this many queries and keys at a time.
constexpr int64_t kTileSide = 256;
/// Stands for the logarithm of an empty sum. Unlike minus infinity, it may be taken from itself.
constexpr double kNothingYet = -1e30;

/// Consecutive tokens: their places in the sequence, and where their rank keeps the first.
struct Run {
  Range places;
  int64_t offset;

  at::Tensor of(const at::Tensor& by_head) const {
    return by_head.narrow(3, offset, places.size());
  }
};

/// Tensors "by head" are [sequences, key heads, queries for each key, tokens, features].
class Ring {
 public:
  Ring(const Attention& attention, const MicrobatchState& state)
      : attention_(attention),
        group_(state.rank.group(state.mesh().context)),
        device_(state.rank.device()),
        length_(state.batch.rows_per_example),
        positions_(state.packed_positions()),
        dropout_(state.training ? attention.dropout : 0),
        random_(state.random.with(attention.name)),
        weights_(state.example_placement(state.mesh().inner)
                     .shard({state.examples, attention.heads, length_, length_}, state.position())),
        sequences_(weights_.local_shape()[0]) {}

  /// Returns the output, and the logarithm of each query's sum of exponentials.
  std::pair<at::Tensor, at::Tensor> forward(const at::Tensor& query, at::Tensor block) const {
    const auto q = by_head(widened(query), key_heads(block), tokens_of(group_.rank()));
    const auto output = at::zeros_like(q);
    const auto log_sum = at::full_like(q.narrow(4, 0, 1), kNothingYet);
    for (int turn = 0; turn < group_.size(); ++turn) {
      if (turn > 0) block = pass_on(block, turn);
      const auto kv = keys_and_values(widened(block), turn);
      for (const auto& [queries, keys] : tiles_of(turn)) {
        const auto scores = scores_of(q, kv[0], queries, keys);
        const auto before = queries.of(log_sum);
        const auto after = at::logaddexp(before, scores.logsumexp(4, true));
        const auto weights = dropped(scores.sub_(after).exp_(), kept(queries, keys));
        queries.of(output).mul_((before - after).exp()).add_(weights.matmul(keys.of(kv[1])));
        before.copy_(after);
      }
    }
    return {by_token(output), log_sum};
  }

  /// Returns the gradients of the query and of the block, which goes round again with its own.
  std::pair<at::Tensor, at::Tensor> backward(const at::Tensor& query, at::Tensor block,
                                             const at::Tensor& output, const at::Tensor& log_sum,
                                             const at::Tensor& gradient) const {
    const auto own_by_head = [&](const at::Tensor& x) {
      return by_head(widened(x), key_heads(block), tokens_of(group_.rank()));
    };
    const auto q = own_by_head(query);
    const auto dy = own_by_head(gradient);
    const auto mean_slope = (dy * own_by_head(output)).sum(4, true);
    const auto dq = at::zeros_like(q);
    auto d_block = at::zeros_like(block, q.scalar_type());
    for (int turn = 0; turn < group_.size(); ++turn) {
      if (turn > 0) block = pass_on(block, turn);
      const auto kv = keys_and_values(widened(block), turn);
      const auto dkv = keys_and_values(d_block, turn);
      for (const auto& [queries, keys] : tiles_of(turn)) {
        const auto mask = kept(queries, keys);
        const auto weights = scores_of(q, kv[0], queries, keys).sub_(queries.of(log_sum)).exp_();
        keys.of(dkv[1]).add_(dropped(weights, mask).mT().matmul(queries.of(dy)).sum(2, true));
        const auto d_scores = dropped(queries.of(dy).matmul(keys.of(kv[1]).mT()), mask)
                                  .sub_(queries.of(mean_slope))
                                  .mul_(weights);
        queries.of(dq).add_(d_scores.matmul(keys.of(kv[0])), attention_.scale);
        keys.of(dkv[0]).add_(d_scores.mT().matmul(queries.of(q)).sum(2, true), attention_.scale);
      }
      d_block = pass_on(d_block, turn + 1);
    }
    return {by_token(dq), d_block};
  }

 private:
  /// Whose block this rank holds after so many turns.
  int owner_at(int turn) const { return (group_.rank() + group_.size() - turn) % group_.size(); }

  int64_t tokens_of(int owner) const {
    const auto [early, late] = zigzag_pieces(length_, group_.size(), owner);
    return early.size() + late.size();
  }

  int64_t key_heads(const at::Tensor& block) const {
    return block.size(1) / 2 / attention_.head_dim;
  }

  // As an all-to-all, because sends that go round a ring may all block.
  at::Tensor pass_on(const at::Tensor& block, int turn) const {
    Shape sent(group_.size()), received(group_.size());
    sent[(group_.rank() + 1) % group_.size()] = block.size(0);
    received[owner_at(1)] = sequences_ * tokens_of(owner_at(turn));
    return group_.all_to_all(block, sent, received);
  }

  at::Tensor by_head(const at::Tensor& x, int64_t key_heads, int64_t tokens) const {
    const int64_t width = attention_.head_dim;
    return x.reshape({sequences_, tokens, key_heads, x.size(1) / key_heads / width, width})
        .permute({0, 2, 3, 1, 4});
  }

  static at::Tensor by_token(const at::Tensor& x) {
    return x.permute({0, 3, 1, 2, 4}).flatten(2).flatten(0, 1);
  }

  /// Views of a block, which has each token's keys and then its values.
  Tensors keys_and_values(const at::Tensor& block, int turn) const {
    return by_head(block, 2 * key_heads(block), tokens_of(owner_at(turn))).tensor_split(2, 1);
  }

  std::vector<Run> runs_of(int owner) const {
    std::vector<Run> runs;
    int64_t offset = 0;
    for (const Range piece : zigzag_pieces(length_, group_.size(), owner)) {
      for (int64_t begin = piece.begin; begin < piece.end; begin += kTileSide) {
        runs.push_back({{begin, std::min(begin + kTileSide, piece.end)}, offset});
        offset += runs.back().places.size();
      }
    }
    return runs;
  }

  /// The runs of this rank's queries, with each run of the block's keys that some of them see.
  std::vector<std::pair<Run, Run>> tiles_of(int turn) const {
    std::vector<std::pair<Run, Run>> tiles;
    for (const Run& queries : runs_of(group_.rank())) {
      for (const Run& keys : runs_of(owner_at(turn))) {
        const int64_t least_gap = queries.places.begin - (keys.places.end - 1);
        if (keys.places.begin < queries.places.end && least_gap < window()) {
          tiles.emplace_back(queries, keys);
        }
      }
    }
    return tiles;
  }

  int64_t window() const { return attention_.window.value_or(length_); }

  at::Tensor scores_of(const at::Tensor& q, const at::Tensor& k, const Run& queries,
                       const Run& keys) const {
    auto scores = (queries.of(q) * attention_.scale).matmul(keys.of(k).mT());
    const auto [first, end] = queries.places;
    const bool sees_all = keys.places.end <= first && end - keys.places.begin <= window();
    if (sees_all && !positions_.defined()) return scores;
    const auto gaps =
        at::arange(first, end).unsqueeze(1) - at::arange(keys.places.begin, keys.places.end);
    auto hidden = (gaps < 0) | (gaps >= window());
    if (positions_.defined()) {
      hidden = hidden |
               (gaps > positions_.slice(1, first, end).reshape({sequences_, 1, 1, end - first, 1}));
    }
    return scores.masked_fill_(hidden.to(device_), -std::numeric_limits<double>::infinity());
  }

  /// Undefined without dropout.
  at::Tensor kept(const Run& queries, const Run& keys) const {
    if (dropout_ == 0) return {};
    Shard tile = weights_;
    tile.ranges[2] = {queries.places};
    tile.ranges[3] = {keys.places};
    return random_mask(tile, random_, dropout_).to(device_);
  }

  at::Tensor dropped(const at::Tensor& x, const at::Tensor& mask) const {
    return mask.defined() ? (x * mask.view(x.sizes())).mul_(survivor_scale(dropout_)) : x;
  }

  Attention attention_;
  Group group_;
  c10::Device device_;
  int64_t length_;
  at::Tensor positions_;
  double dropout_;
  RandomKey random_;
  /// This rank's sequences and heads, of all attention weights.
  Shard weights_;
  int64_t sequences_;
};

}  // namespace

at::Tensor ring_attention(const Attention& attention, const Tensors& inputs,
                          const MicrobatchState& state) {
  const Tensors parts = three_of(inputs);
  const auto query = parts[0].contiguous();
  const auto block = at::cat({parts[1], parts[2]}, 1);
  const at::ScalarType type = query.scalar_type();
  return differentiable({query, block}, [&] {
    const Ring ring(attention, state);
    const auto attended = ring.forward(query, block);
    return Differentiated{{attended.first.to(type)}, [=](const Tensors& gradients) {
                            const auto [d_query, d_block] = ring.backward(
                                query, block, attended.first, attended.second, gradients[0]);
                            return Tensors{d_query.to(type), d_block.to(type)};
                          }};
  })[0];
}

}  // namespace rankwise
