#include "engine/parallel/gradients.h"

#include <cmath>
#include <map>
#include <ranges>
#include <set>
#include <tuple>

#include "common/base/shape.h"
#include "common/sharding/shares.h"
#include "engine/kernels/optimizer.h"
#include "engine/kernels/precision.h"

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

void allocate(Bucket& bucket, int rank) {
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
    if (like.scalar_type() == bucket.flat.scalar_type()) {
      parameter->value.mutable_grad() = parameter->gradient;  // autograd adds in place
    }
  }
}

}  // namespace

Gradients::Gradients(Rank& rank, const std::vector<ParameterPtr>& parameters,
                     const std::vector<Chunk>& chunks)
    : rank_(rank), buckets_(sort_into_buckets(parameters)) {
  const std::vector<int> pipeline = rank.mesh().pipeline.members(rank.index());
  for (Bucket& bucket : buckets_) {
    allocate(bucket, rank.index());
    std::vector<int> holders;
    for (const int stage : bucket.first().stages) holders.push_back(pipeline[stage]);
    bucket.tied = rank.world().group("tied", holders);
    for (const ParameterPtr& parameter : bucket.parameters) bucket_of_[parameter.get()] = &bucket;
  }
  for (const StageLayer& layer : chunks | std::views::join) {
    for (const ParameterPtr& parameter : layer.parameters) {
      if (parameter->trainable) ++bucket_of_.at(parameter.get())->uses;
    }
  }
}

void Gradients::zero() {
  for (Bucket& bucket : buckets_) {
    if (auto reduction = std::exchange(bucket.reduction, {})) reduction->wait();
    bucket.uses_done = 0;
    bucket.flat.zero_();
  }
}

void Gradients::open(const StageLayer& layer) {
  for (const ParameterPtr& p : layer.parameters) {
    if (!p->shards_gradient()) continue;
    const Shape shape = p->local_shape(rank_.index());
    p->gradient = p->kept_gradient.new_zeros(shape);
  }
}

void Gradients::take_from_autograd(const StageLayer& layer) {
  for (const ParameterPtr& parameter : layer.parameters) {
    if (!parameter->trainable) continue;
    at::Tensor& left = parameter->value.mutable_grad();
    if (!left.defined() || left.is_same(parameter->gradient)) continue;
    parameter->gradient.add_(left);
    left.reset();
  }
}

void Gradients::start_reduce(const StageLayer& layer, bool is_final) {
  finish_scatters();  // those of the layer before have had this one's pass to arrive
  for (const ParameterPtr& parameter : layer.parameters) {
    if (!parameter->trainable) continue;
    if (parameter->shards_gradient()) {
      const auto whole = std::exchange(parameter->gradient, {});
      const auto rows = at::empty_like(parameter->kept_gradient);
      const Group& group = rank_.group(parameter->zero);
      scatters_.push_back(
          {parameter->kept_gradient, whole, rows,
           group.start_reduce_scatter(rows, whole, share_sizes(whole.size(0), group.size()))});
    } else if (Bucket& bucket = *bucket_of_.at(parameter.get()); is_final) {
      // A tied bucket would wait for another stage, which may be waiting for this one.
      if (++bucket.uses_done == bucket.uses && bucket.tied.size() == 1) start_sum(bucket);
    }
  }
}

void Gradients::finish_scatters() {
  for (Scatter& scatter : std::exchange(scatters_, {})) {
    scatter.pending.wait();
    scatter.kept.add_(scatter.rows);
  }
}

void Gradients::start_sum(Bucket& bucket) {
  const Parameter& first = bucket.first();
  for (const Axis axis : first.unreduced) rank_.group(axis).all_reduce(bucket.flat);
  bucket.tied.all_reduce(bucket.flat);
  bucket.reduction = rank_.group(first.gradient_replicas()).start_all_reduce(bucket.flat);
}

void Gradients::reduce() {
  for (Bucket& bucket : buckets_) {
    if (!bucket.reduction) start_sum(bucket);
  }
  for (Bucket& bucket : buckets_) bucket.reduction->wait();
}

void Gradients::scale(double factor) {
  for (const Bucket& bucket : buckets_) bucket.flat.mul_(factor);
}

double Gradients::norm() {
  long double squares = 0;
  for (const Bucket& bucket : buckets_) {
    if (!bucket.first().is_led_by(rank_.index(), rank_.mesh())) continue;
    const Axis replicas = bucket.first().gradient_replicas();
    const Range mine =
        share(bucket.flat.numel(), replicas.size, replicas.coordinate(rank_.index()));
    squares += sum_of_squares(bucket.flat.narrow(0, mine.begin, mine.size()));
  }
  return std::sqrt(sum_over(rank_.everyone(), static_cast<double>(squares), rank_.device()));
}

}  // namespace rankwise
