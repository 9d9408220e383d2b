#include "engine/parallel/gradients.h"

#include <cmath>
#include <map>
#include <set>
#include <tuple>

#include "common/base/shape.h"
#include "common/sharding/shares.h"
#include "engine/kernels/optimizer.h"
#include "engine/kernels/precision.h"

namespace rankwise {
namespace {

constexpr int64_t kBucketElements = 1 << 22;
/// Kernels may round differently at another alignment, and replicas must get the same bits.
constexpr int64_t kAlignment = 16;

int64_t padded_size(const Parameter& parameter) {
  return (parameter.value.numel() + kAlignment - 1) / kAlignment * kAlignment;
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

void allocate(Bucket& bucket) {
  int64_t size = 0;
  for (const ParameterPtr& parameter : bucket.parameters) size += padded_size(*parameter);
  const at::Tensor& like = bucket.first().value;
  bucket.flat = at::zeros({size}, like.options().dtype(wide_type(like.scalar_type())));
  int64_t offset = 0;
  for (const ParameterPtr& parameter : bucket.parameters) {
    const at::Tensor& value = parameter->value;
    parameter->gradient = bucket.flat.narrow(0, offset, value.numel()).view(value.sizes());
    offset += padded_size(*parameter);
  }
}

}  // namespace

Gradients::Gradients(Rank& rank, const std::vector<ParameterPtr>& parameters)
    : rank_(rank), buckets_(sort_into_buckets(parameters)) {
  const std::vector<int> pipeline = rank.mesh().pipeline.members(rank.index());
  for (Bucket& bucket : buckets_) {
    allocate(bucket);
    std::vector<int> holders;
    for (const int stage : bucket.first().stages) holders.push_back(pipeline[stage]);
    bucket.tied = rank.world().group("tied", holders);
    for (const ParameterPtr& parameter : bucket.parameters) {
      if (parameter->value.scalar_type() == bucket.flat.scalar_type()) {
        parameter->value.mutable_grad() = parameter->gradient;  // autograd adds in place
      } else {
        narrower_.push_back(parameter);
      }
    }
  }
}

void Gradients::zero() {
  for (const Bucket& bucket : buckets_) bucket.flat.zero_();
}

void Gradients::take_from_autograd() {
  for (const ParameterPtr& parameter : narrower_) {
    at::Tensor& left = parameter->value.mutable_grad();
    if (left.defined()) parameter->gradient.add_(left);
    left.reset();
  }
}

void Gradients::reduce() {
  for (const Bucket& bucket : buckets_) {
    for (const Axis axis : bucket.first().unreduced) rank_.group(axis).all_reduce(bucket.flat);
    bucket.tied.all_reduce(bucket.flat);
  }
  std::vector<Pending> reductions;
  reductions.reserve(buckets_.size());
  for (const Bucket& bucket : buckets_) {
    reductions.push_back(rank_.group(bucket.first().replicas).start_all_reduce(bucket.flat));
  }
  for (Pending& reduction : reductions) reduction.wait();
}

void Gradients::scale(double factor) {
  for (const Bucket& bucket : buckets_) bucket.flat.mul_(factor);
}

double Gradients::norm() {
  long double squares = 0;
  for (const Bucket& bucket : buckets_) {
    if (!bucket.first().is_led_by(rank_.index(), rank_.mesh())) continue;
    const Axis replicas = bucket.first().replicas;
    const Range mine =
        share(bucket.flat.numel(), replicas.size, replicas.coordinate(rank_.index()));
    squares += sum_of_squares(bucket.flat.narrow(0, mine.begin, mine.size()));
  }
  return std::sqrt(sum_over(rank_.everyone(), static_cast<double>(squares), rank_.device()));
}

}  // namespace rankwise
