#include "engine/train/optimizer.h"

#include <cmath>
#include <numeric>

#include "engine/kernels/optimizer.h"
#include "engine/kernels/precision.h"
#include "engine/train/schedules.h"

namespace rankwise {
namespace {

/// Fills `rows` with the start of each of the padded `shares`, in equal parts.
void unpack(const at::Tensor& shares, const at::Tensor& rows) {
  if (rows.numel() == 0) return;
  const auto parts = rows.view({shares.size(0), -1});
  parts.copy_(shares.narrow(1, 0, parts.size(1)));
}

}  // namespace

std::vector<std::pair<std::string, at::Tensor>> OptimizerSlot::tensors() {
  const std::string& name = parameter->name;
  if (!parameter->trainable) return {{name, master}};
  if (!exp_avg.defined()) {
    exp_avg = at::zeros_like(master);
    exp_avg_sq = at::zeros_like(master);
  }
  return {{name, master},
          {"optimizer.exp_avg." + name, exp_avg},
          {"optimizer.exp_avg_sq." + name, exp_avg_sq}};
}

Optimizer::Optimizer(
    Rank& rank, const std::vector<ParameterPtr>& parameters, const OptimizerOptions& options,
    const std::function<void(const Parameter&, const Shard&, const at::Tensor&)>& initialize)
    : rank_(rank), options_(options) {
  for (const ParameterPtr& parameter : parameters) {
    auto master = parameter->own_value(rank.index());
    if (parameter->trainable && master.scalar_type() != wide_type(master.scalar_type())) {
      master = at::empty_like(master, at::kFloat);
      initialize(*parameter, parameter->state_placement().shard(parameter->shape, rank.index()),
                 master);
    }
    slots_.push_back({parameter, master});
  }
}

void Optimizer::update(OptimizerSlot& slot, int64_t updates, double grad_norm) const {
  const Parameter& parameter = *slot.parameter;
  if (!parameter.trainable) return;
  if (!slot.exp_avg.defined()) slot.tensors();
  const double lr = learning_rate(options_, updates);
  const double second = beta2(options_, updates);
  const auto t = static_cast<double>(updates + 1);
  const simd::AdamWStep step{
      .gradient_scale = options_.clip > 0 ? std::min(1.0, options_.clip / (grad_norm + 1e-6)) : 1,
      .beta1 = options_.beta1,
      .beta2 = second,
      .eps = options_.eps,
      .decay = parameter.shape.size() >= 2 ? 1 - lr * options_.weight_decay : 1,
      .step_size = lr / (1 - std::pow(options_.beta1, t)),
      .root_correction = std::sqrt(1 - std::pow(second, t))};
  adamw_update(step, parameter.own_gradient(rank_.index()), slot.master, slot.exp_avg,
               slot.exp_avg_sq);
}

void Optimizer::publish(std::span<const Bucket> buckets) {
  for (const OptimizerSlot& slot : slots_) {
    const Parameter& parameter = *slot.parameter;
    if (slot.master.scalar_type() == parameter.value.scalar_type()) continue;
    round_master(slot.master, parameter.own_value(rank_.index()));
  }
  for (const Bucket& bucket : buckets) {
    if (bucket.first().zero.size > 1 && !bucket.first().shards_value()) share_rows(bucket);
  }
}

// Shares are padded to one length, so that two copies unpack a parameter however large the group.
void Optimizer::share_rows(const Bucket& bucket) {
  const Group& group = rank_.group(bucket.first().zero);
  const int members = group.size();
  Shape lengths;
  for (const ParameterPtr& parameter : bucket.parameters) {
    lengths.push_back(parameter->own_value(group.members()[0]).numel());
  }
  const auto mine =
      bucket.first().value.new_zeros({1, std::reduce(lengths.begin(), lengths.end())});
  for (size_t i = 0; const at::Tensor& place : mine.split_with_sizes(lengths, 1)) {
    const Parameter& parameter = *bucket.parameters[i++];
    const auto rows = parameter.own_value(rank_.index()).view(-1);
    place.narrow(1, 0, rows.numel()).copy_(rows);
  }
  for (size_t i = 0;
       const at::Tensor& shares : group.all_gather(mine).split_with_sizes(lengths, 1)) {
    const at::Tensor value = bucket.parameters[i++]->value.detach();
    const int64_t larger = value.size(0) % members;
    const int64_t in_larger = larger * (value.size(0) / members + 1);
    unpack(shares.slice(0, 0, larger), value.slice(0, 0, in_larger));
    unpack(shares.slice(0, larger), value.slice(0, in_larger));
  }
}

}  // namespace rankwise
