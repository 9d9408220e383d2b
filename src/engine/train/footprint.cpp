#include "engine/train/footprint.h"

#include <cmath>
#include <map>
#include <ranges>

#include "common/base/shape.h"
#include "engine/kernels/attention.h"
#include "engine/kernels/precision.h"
#include "engine/layout/partition.h"
#include "engine/layout/schedule.h"
#include "engine/parallel/builder.h"
#include "engine/parallel/matmul.h"

namespace rankwise {
namespace {

/// Matrices that read one input. Sizes are in features.
struct Product {
  bool expands;
  double in;
  std::vector<double> outs;
  bool input_major;
  /// How often a token goes through it, and in how many experts' copies on a rank.
  double visits = 1, copies = 1;
};

struct Traffic {
  double forward = 0, backward = 0;

  void add(double times, const Traffic& other) {
    forward += times * other.forward;
    backward += times * other.backward;
  }
};

/// The bytes of one microbatch's way through a layer, on one rank.
class LayerCosts {
 public:
  LayerCosts(const LanguageModel& model, const Mesh& mesh, const StepSize& step)
      : block_(model.block),
        mesh_(mesh),
        narrow_(static_cast<double>(c10::elementSize(step.dtype))),
        wide_(static_cast<double>(c10::elementSize(wide_type(step.dtype)))),
        packed_bytes_(static_cast<double>(packed_element_bytes(step.dtype))),
        length_(step.seq_len),
        sequences_(std::ceil(std::ceil(1.0 * step.batch / mesh.data.size) /
                             mesh.layout.microbatch_count())),
        width_(block_.width),
        queries_(block_.heads * block_.head_dim),
        keys_(block_.key_heads * block_.head_dim),
        hidden_(block_.hidden),
        visits_(std::max(block_.experts_per_token, 1)),
        head_{true, width_, {1.0 * model.vocabulary}, false} {
    const double copies = std::max(model.model.experts / mesh.expert.size, 1);
    const bool is_gpt2 = !block_.is_llama;
    products_ = {{true, width_, {queries_, keys_, keys_}, is_gpt2},
                 {false, queries_, {width_}, is_gpt2},
                 {true, width_, std::vector(is_gpt2 ? 1 : 2, hidden_), is_gpt2, visits_, copies},
                 {false, hidden_, {width_}, is_gpt2, visits_, copies}};
    if (is_gpt2) products_[0].outs = {3 * width_};
  }

  double stream() const { return narrow_ * on(mesh_.stream, width_); }

  /// What backward needs of a block, and of the head with the loss.
  double block_kept() const {
    const double routed =
        block_.experts_per_token > 0 ? (visits_ + 1) * (narrow_ + wide_) - 2 * narrow_ : 0;
    const double per_stream = 2 * norm() + routed + (block_.drops_stream ? 2 : 0);
    const double per_hidden = !block_.is_llama ? narrow_ + wide_ : 3 * narrow_ + wide_;
    return per_stream * on(mesh_.stream, width_) + attention_kept() +
           per_hidden * visits_ * on(mesh_.inner, hidden_);
  }
  double head_kept() const { return norm() * on(mesh_.stream, width_) + wide_ * logits(); }

  /// What a pass that is put off needs: each product's input, and the gradients of its outputs.
  double block_put_off() const {
    double bytes = 0;
    for (const Product& product : products_) bytes += put_off(product);
    return bytes;
  }
  double head_put_off() const { return put_off(head_); }

  /// The weights that stay packed from one microbatch to the next.
  double block_packed() const {
    double bytes = 0;
    for (const Product& product : products_) bytes += packed(product);
    return bytes;
  }
  double head_packed() const { return packed(head_); }

  /// What is alive beside all that, while a block or the head computes.
  double block_scratch() const {
    const double scores = keeps_scores() && !is_fused() ? 2 * wide_ * this->scores() : 0;
    return std::max(scores, wide_ * visits_ * on(mesh_.inner, hidden_)) + 2 * stream();
  }
  double head_scratch() const { return (narrow_ < wide_ ? narrow_ + wide_ : wide_) * logits(); }

  Traffic block_sent() const {
    Traffic sum;
    for (const Product& product : products_) sum.add(1, sent(product));
    const double cp = mesh_.context.size;
    const double block = on(mesh_.inner, 2 * keys_);
    if (cp > 1) sum.add(block, {(cp - 1) * narrow_, (cp - 1) * narrow_ + cp * wide_});
    sum.add(2 * visits_ * stream() * (1 - 1.0 / mesh_.expert.size), {1, 1});
    return sum;
  }
  Traffic head_sent() const { return sent(head_); }
  Traffic stem_sent() const {
    const double weight = (mesh_.weight.size - 1) * width_ * head_.outs[0];
    const double share = narrow_ / mesh_.tensor.size;
    return {share * (summed(mesh_.stream) * tokens() * width_ + weight),
            share * (gathered(mesh_.stream) * tokens() * width_ + weight)};
  }

 private:
  double tokens() const { return sequences_ * std::ceil(length_ / mesh_.context.size); }

  /// This rank's elements of an activation with so many features.
  double on(const Side& side, double features) const {
    double elements = tokens() * features / side.features.size;
    for (const Axis axis : side.tokens) elements /= axis.size;
    return elements;
  }

  double logits() const { return on(mesh_.inner, head_.outs[0]); }
  double scores() const { return on(mesh_.inner, 1.0 * block_.heads) * length_; }

  /// For each element of the stream: a norm's input, what it derives, and its output.
  double norm() const {
    const bool is_one_kernel = (is_fused() || !block_.is_llama) && mesh_.stream.features.size == 1;
    return (is_one_kernel ? narrow_ : 2 * wide_) + narrow_;
  }

  bool is_fused() const { return wide_ == 4; }
  bool keeps_scores() const {
    return mesh_.context.size == 1 &&
           (is_fused() ? length_ <= kLongestKept : block_.drops_attention);
  }

  double attention_kept() const {
    const double inputs = on(mesh_.inner, queries_ + 2 * keys_);
    const double output = on(mesh_.inner, queries_);
    const double normed = block_.has_head_norms ? (is_fused() ? narrow_ : 2 * wide_) *
                                                      on(mesh_.inner, queries_ + keys_)
                                                : 0;
    if (mesh_.context.size > 1) {
      return normed + narrow_ * inputs + (narrow_ < wide_ ? narrow_ + wide_ : wide_) * output;
    }
    const double per_score = (block_.drops_attention ? 1 : 0) + (keeps_scores() ? wide_ : 0);
    const bool is_unfolded = keeps_scores() && !is_fused();
    return normed + narrow_ * output + per_score * scores() +
           wide_ * (is_unfolded ? 3 * output + scores() : inputs);
  }

  /// For forward and for backward.
  double packed(const Product& product) const {
    const double rows = tokens() * product.visits / product.copies;
    if (!keeps_weights_packed(mesh_, std::llround(rows))) return 0;
    const double outs = std::reduce(product.outs.begin(), product.outs.end());
    return 2 * packed_bytes_ * product.copies * product.in * outs / mesh_.tensor.size;
  }

  std::tuple<const Side&, const Side&> sides_of(const Product& product) const {
    return product.expands ? std::tie(mesh_.stream, mesh_.inner)
                           : std::tie(mesh_.inner, mesh_.stream);
  }

  double put_off(const Product& product) const {
    const auto [from, to] = sides_of(product);
    const double outs = std::reduce(product.outs.begin(), product.outs.end());
    const double whole_rows = mesh_.uses_summa() ? 1 : 1 + gathered(to);
    return narrow_ * product.visits * (on(from, product.in) + whole_rows * on(to, outs));
  }

  /// How often the tensor group as a whole sends each element, to gather it or to sum it.
  static double gathered(const Side& side) {
    return side.splits_tokens_along(side.exchange) ? side.exchange.size - 1 : 0;
  }
  static double summed(const Side& side) { return 2.0 * (side.exchange.size - 1) - gathered(side); }

  // docs/layouts.md derives these.
  Traffic sent(const Product& product) const {
    const auto [from, to] = sides_of(product);
    const double rows = tokens() * product.visits;
    const double x = rows * product.in;
    Traffic all;
    if (!mesh_.uses_summa()) all.add(x, {gathered(from), gathered(from) + summed(from)});
    for (const double out : product.outs) {
      const double y = rows * out;
      const double w = product.copies * product.in * out;
      if (mesh_.uses_summa()) {
        const double moved = (product.input_major ? x : y) + mesh_.layout.depth * w;
        all.add((mesh_.summa_row.size - 1) * moved, {1, 2});
      } else {
        all.add(y, {summed(to), gathered(to)});
        all.add((mesh_.weight.size - 1) * w, {1, 2});
      }
    }
    const double share = narrow_ / mesh_.tensor.size;
    return {share * all.forward, share * all.backward};
  }

  const BlockSizes& block_;
  const Mesh& mesh_;
  double narrow_, wide_, packed_bytes_, length_, sequences_, width_, queries_, keys_, hidden_,
      visits_;
  Product head_;
  std::vector<Product> products_;
};

double activations_of(const LayerCosts& costs, const Layout& layout,
                      const std::vector<Range>& chunks, const std::vector<Action>& order,
                      int layers) {
  const bool is_cut = layout.recompute || layout.dp * layout.cp > 1;
  const double block = costs.block_kept() + (is_cut ? costs.stream() : 0);
  const double recomputed = layout.recompute ? block : 0;
  double live = 0;
  double peak = 0;
  for (const Action& action : order) {
    const auto count = static_cast<double>(chunks[action.chunk].size());
    const double heads = chunks[action.chunk].end == layers ? 1 : 0;
    const double kept = count * (layout.recompute ? costs.stream() : block) + 2 * costs.stream();
    const double put_off = weights_pass(layout) == Pass::Weights
                               ? count * costs.block_put_off() + heads * costs.head_put_off()
                               : 0;
    if (action.pass == Pass::Forward) {
      live += kept + heads * costs.head_kept();
      peak = std::max(peak, live + heads * costs.head_scratch());
    } else if (action.pass == Pass::Backward) {
      live -= heads * costs.head_kept();
      peak = std::max(peak, live + recomputed + costs.block_scratch());
      live += put_off - kept;
      peak = std::max(peak, live + recomputed + costs.block_scratch());
    } else {
      live -= put_off;
    }
  }
  for (const Range& chunk : chunks) {
    peak += static_cast<double>(chunk.size()) * costs.block_packed() +
            (chunk.end == layers ? costs.head_packed() : 0);
  }
  return peak;
}

/// Of an all-reduce, for each element. Gathering and scattering take half.
double summing(int ranks) { return 2 * (1 - 1.0 / ranks); }

double sent_for_weights(const std::vector<Chunk>& chunks, const LanguageModel& model,
                        const Mesh& mesh, int rank, at::ScalarType dtype) {
  const auto narrow = static_cast<double>(c10::elementSize(dtype));
  const auto wide = static_cast<double>(c10::elementSize(wide_type(dtype)));
  std::map<const Parameter*, int> uses;
  for (const StageLayer& layer : chunks | std::views::join) {
    for (const ParameterPtr& parameter : layer.parameters) ++uses[parameter.get()];
  }
  double bytes = 0;
  for (const auto& [p, count] : uses) {
    const auto held = static_cast<double>(element_count(p->local_shape(rank)));
    const double moved = held * summing(p->zero.size) / 2;
    const double passes = count * mesh.layout.microbatch_count();
    double sums = summing(p->gradient_replicas().size);
    for (const Axis axis : p->unreduced) sums += summing(axis.size);
    if (mesh.pipeline.size > 1 && model.tied_to && p->name == *model.tied_to + ".weight")
      sums += summing(2);
    bytes += wide * sums * held / (p->shards_gradient() ? p->zero.size : 1);
    if (p->shards_gradient()) bytes += wide * passes * moved;
    bytes += narrow * moved * (p->shards_value() ? 2 * passes : 1);
  }
  if (mesh.layout.zero == 3 && mesh.pipeline.coordinate(rank) == mesh.pipeline.size - 1) {
    // The head's weights stay whole from its forward pass to its backward.
    for (const ParameterPtr& p : chunks.back().back().parameters) {
      const auto held = static_cast<double>(element_count(p->local_shape(rank)));
      const int turns =
          mesh.layout.schedule == Schedule::GPipe ? 1 : mesh.layout.microbatch_count();
      bytes -= narrow * turns * held * summing(p->zero.size) / 2;
    }
  }
  return bytes;
}

double sent_for_activations(const LayerCosts& costs, const Mesh& mesh,
                            const std::vector<Range>& chunks, int layers) {
  const Layout& layout = mesh.layout;
  const bool scatters = layout.scatter && mesh.stream_is_replicated();
  const double message = layout.pp > 1 ? costs.stream() / (scatters ? layout.tp : 1) : 0;
  const double rejoined = scatters ? message * (layout.tp - 1) : 0;
  const auto total = [](const Traffic& traffic, bool is_recomputed) {
    return (is_recomputed ? 2 : 1) * traffic.forward + traffic.backward;
  };
  double bytes = 0;
  for (const Range& chunk : chunks) {
    bytes += static_cast<double>(chunk.size()) * total(costs.block_sent(), layout.recompute);
    bytes += chunk.begin == 0 ? total(costs.stem_sent(), layout.recompute) : message + rejoined;
    bytes += chunk.end == layers ? total(costs.head_sent(), false) : message + rejoined;
  }
  return bytes * layout.microbatch_count();
}

}  // namespace

std::vector<Footprint> footprint_by_stage(const LanguageModel& model, const Layout& layout,
                                          const StepSize& step) {
  const Mesh mesh(layout);
  const LayerCosts costs(model, mesh, step);
  const int layers = static_cast<int>(model.model.layers.size());
  const Parts parts = partition_layers(layers, layout, model.model.costs);
  const Orders orders = training_orders(layout);
  const auto whole = [](double bytes) { return std::llround(std::min(bytes, 9e18)); };
  std::vector<Footprint> stages;
  for (int stage = 0; stage < layout.pp; ++stage) {
    const int rank = stage * mesh.pipeline.stride;
    const auto chunks = Builder(mesh, rank, 0).build(model.model);
    stages.push_back({whole(activations_of(costs, layout, parts[stage], orders[stage], layers)),
                      whole(sent_for_weights(chunks, model, mesh, rank, step.dtype) +
                            sent_for_activations(costs, mesh, parts[stage], layers))});
  }
  return stages;
}

}  // namespace rankwise
