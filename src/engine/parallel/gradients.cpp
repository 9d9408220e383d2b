#include "engine/parallel/gradients.h"

#include <map>
#include <ranges>
#include <set>
#include <tuple>

#include "common/base/shape.h"
#include "common/sharding/shares.h"
#include "engine/kernels/precision.h"
#include "engine/parallel/global_norm.h"

namespace rankwise {
namespace {

constexpr int64_t kBucketElements = 1 << 20;
/// Kernels may round differently at another alignment, and replicas must get the same bits.
constexpr int64_t kAlignment = 16;

Shape kept_shape(const Parameter& parameter, int rank) {
  return parameter.gradient_placement().shard(parameter.shape, rank).local_shape();
}

int64_t padded_size(const Parameter& parameter, int rank) {
  return (element_count(kept_shape(parameter, rank)) + kAlignment - 1) / kAlignment * kAlignment;
}

/// Only parameters that lie alike share a bucket. A backend may sum in an order that depends on
/// the offset, and this way all ranks that hold the same shard have it at the same offset.
auto kind_of(const Parameter& parameter) {
  std::set<Axis> split_axes;
  for (const Split& split : parameter.placement.splits) split_axes.insert(split.axis);
  const std::string tie = parameter.stages.size() > 1 ? parameter.name : "";
  return std::tuple(split_axes, parameter.unreduced, parameter.replicas, parameter.zero, tie);
}

std::vector<Bucket> sort_into_buckets(const std::vector<ParameterPtr>& parameters) {
  std::vector<Bucket> buckets;
  std::vector<int64_t> loads;
  std::map<decltype(kind_of(Parameter{})), size_t> open;
  for (const ParameterPtr& parameter : parameters) {
    if (!parameter->trainable) continue;
    auto [entry, is_new] = open.try_emplace(kind_of(*parameter));
    if (is_new || loads[entry->second] >= kBucketElements) {
      entry->second = buckets.size();
      buckets.emplace_back();
      loads.push_back(0);
    }
    buckets[entry->second].parameters.push_back(parameter);
    // An even share stands in for the local size, so that all ranks cut at the same parameters.
    int64_t load = element_count(parameter->shape);
    for (const Split& split : parameter->placement.splits) load /= split.axis.size;
    loads[entry->second] += load;
  }
  // Stages declare tied parameters in different orders, and must reduce them in one.
  std::ranges::stable_sort(buckets, {}, [](const Bucket& bucket) {
    return std::get<std::string>(kind_of(bucket.first()));
  });
  return buckets;
}

void allocate(Bucket& bucket, int rank, bool same_bits) {
  int64_t size = 0;
  for (const ParameterPtr& parameter : bucket.parameters) size += padded_size(*parameter, rank);
  const at::Tensor& like = bucket.first().value;
  bucket.flat = at::zeros({size}, like.options().dtype(wide_type(like.scalar_type())));
  int64_t offset = 0;
  for (const ParameterPtr& parameter : bucket.parameters) {
    const Shape shape = kept_shape(*parameter, rank);
    parameter->kept_gradient = bucket.flat.narrow(0, offset, element_count(shape)).view(shape);
    offset += padded_size(*parameter, rank);
    if (parameter->shards_gradient()) continue;
    parameter->gradient = parameter->kept_gradient;
    if (!same_bits && like.scalar_type() == bucket.flat.scalar_type()) {
      parameter->value.mutable_grad() = parameter->gradient;  // autograd adds in place
    }
  }
}

}  // namespace

Gradients::Gradients(Rank& rank, const std::vector<ParameterPtr>& parameters,
                     const std::vector<Chunk>& chunks)
    : rank_(rank), buckets_(sort_into_buckets(parameters)), own_buckets_(buckets_.size()) {
  const Mesh& mesh = rank.mesh();
  std::ranges::move(sort_into_buckets(find_uses(chunks)), std::back_inserter(buckets_));
  const std::vector<int> pipeline = mesh.pipeline.members(rank.index());
  std::map<ParameterPtr, Bucket*> bucket_of;
  for (Bucket& bucket : buckets_) {
    allocate(bucket, rank.index(), mesh.same_bits);
    std::vector<int> holders;
    for (const int stage : bucket.first().stages) holders.push_back(pipeline[stage]);
    bucket.tied = rank.world().group("tied", holders);
    for (const ParameterPtr& parameter : bucket.parameters) bucket_of[parameter] = &bucket;
  }
  for (Use& use : uses_ | std::views::values | std::views::join) {
    use.bucket = bucket_of.at(use.holder);
    ++use.bucket->uses;
    use.sum.emplace(use.holder->kept_gradient, mesh.same_bits);
  }
}

std::vector<ParameterPtr> Gradients::find_uses(const std::vector<Chunk>& chunks) {
  std::vector<ParameterPtr> twins;
  std::set<ParameterPtr> seen;
  for (const StageLayer& layer : chunks | std::views::join) {
    std::vector<Use>& uses = uses_[&layer];
    for (const ParameterPtr& parameter : layer.parameters) {
      if (!parameter->trainable) continue;
      // Where a pipeline parts the two uses, their sums meet last. So they must in all layouts.
      const bool is_second = rank_.mesh().same_bits && !seen.insert(parameter).second;
      if (is_second) twins.push_back(std::make_shared<Parameter>(*parameter));
      uses.push_back({parameter, is_second ? twins.back() : parameter});
    }
  }
  return twins;
}

void Gradients::zero() {
  for (Bucket& bucket : buckets_) {
    if (auto reduction = std::exchange(bucket.reduction, {})) reduction->wait();
    bucket.uses_done = 0;
    bucket.flat.zero_();
  }
  for (Use& use : uses_ | std::views::values | std::views::join) use.sum->restart();
}

void Gradients::open(const StageLayer& layer) {
  for (Use& use : uses_.at(&layer)) {
    Parameter& p = *use.parameter;
    p.gradient = p.shards_gradient() ? p.kept_gradient.new_zeros(p.local_shape(rank_.index()))
                                     : use.sum->open();
  }
}

void Gradients::close(const StageLayer& layer) {
  for (Use& use : uses_.at(&layer)) {
    Parameter& p = *use.parameter;
    if (at::Tensor& left = p.value.mutable_grad(); left.defined() && !left.is_same(p.gradient)) {
      p.gradient.add_(std::exchange(left, {}));
    }
    if (p.shards_gradient()) continue;
    use.sum->close();
    p.gradient = p.kept_gradient;
  }
}

void Gradients::start_reduce(const StageLayer& layer, bool is_final) {
  finish_scatters();  // those of the layer before have had this one's pass to arrive
  for (Use& use : uses_.at(&layer)) {
    if (Parameter& p = *use.parameter; p.shards_gradient()) {
      const auto whole = std::exchange(p.gradient, {});
      const auto rows = at::empty_like(p.kept_gradient);
      const Group& group = rank_.group(p.zero);
      scatters_.push_back(
          {&use, whole, rows,
           group.start_reduce_scatter(rows, whole, share_sizes(whole.size(0), group.size()))});
    } else if (is_final && ++use.bucket->uses_done == use.bucket->uses) {
      start_sum(*use.bucket);
    }
  }
}

void Gradients::finish_scatters() {
  for (Scatter& scatter : std::exchange(scatters_, {})) {
    scatter.pending.wait();
    scatter.use->sum->open().add_(scatter.rows);
    scatter.use->sum->close();
  }
}

void Gradients::start_sum(Bucket& bucket) {
  const Parameter& first = bucket.first();
  for (const Axis axis : first.unreduced) rank_.sum(axis, bucket.flat);
  bucket.reduction = rank_.start_sum(first.gradient_replicas(), bucket.flat);
}

void Gradients::reduce() {
  for (Bucket& bucket : buckets_) {
    if (!bucket.reduction) start_sum(bucket);
  }
  for (Bucket& bucket : buckets_) {
    bucket.reduction->wait();
    bucket.tied.all_reduce(bucket.flat);
  }
  for (const Use& use : uses_ | std::views::values | std::views::join) {
    if (use.holder != use.parameter) use.parameter->kept_gradient.add_(use.holder->kept_gradient);
  }
}

void Gradients::scale(double factor) {
  for (const Bucket& bucket : buckets()) bucket.flat.mul_(factor);
}

double Gradients::norm() {
  Tensors parts;
  for (const Bucket& bucket : buckets()) {
    if (!bucket.first().is_led_by(rank_.index(), rank_.mesh())) continue;
    const Axis replicas = bucket.first().gradient_replicas();
    const Range mine =
        share(bucket.flat.numel(), replicas.size, replicas.coordinate(rank_.index()));
    parts.push_back(bucket.flat.narrow(0, mine.begin, mine.size()));
  }
  return rank_.mesh().same_bits ? norm_on_grid(parts, rank_.everyone())
                                : norm_over(parts, rank_.everyone(), rank_.device());
}

}  // namespace rankwise
