#include "engine/parallel/weights.h"

#include <ATen/ATen.h>

#include "common/sharding/shares.h"

namespace rankwise {
namespace {

void give_memory(const at::Tensor& whole) {
  const at::Storage& storage = whole.storage();
  storage.set_data_ptr_noswap(storage.allocator()->allocate(storage.nbytes()));
}

void take_memory(const at::Tensor& whole) {
  whole.storage().set_data_ptr_noswap({nullptr, whole.device()});
}

}  // namespace

Weights::Weights(Rank& rank, const std::vector<ParameterPtr>& parameters) : rank_(rank) {
  for (const ParameterPtr& parameter : parameters) {
    if (!parameter->shards_value()) continue;
    const Shape shape = parameter->local_shape(rank.index());
    take_memory(gathered_[parameter.get()].whole = parameter->kept_value.new_empty(shape));
  }
}

void Weights::start_gather(const StageLayer& layer) {
  for (const ParameterPtr& parameter : layer.parameters) {
    if (!parameter->shards_value()) continue;
    auto& [whole, users, pending] = gathered_.at(parameter.get());
    if (users++ > 0) continue;
    give_memory(whole);
    pending = rank_.group(parameter->zero)
                  .start_all_gather(whole, parameter->kept_value,
                                    share_sizes(whole.size(0), parameter->zero.size));
  }
}

void Weights::wait_for(const StageLayer& layer) {
  for (const ParameterPtr& parameter : layer.parameters) {
    if (!parameter->shards_value()) continue;
    Gathered& gathered = gathered_.at(parameter.get());
    gathered.pending.wait();
    parameter->value.set_data(gathered.whole);
  }
}

void Weights::release(const StageLayer& layer) {
  for (const ParameterPtr& parameter : layer.parameters) {
    if (!parameter->shards_value()) continue;
    Gathered& gathered = gathered_.at(parameter.get());
    parameter->value.set_data(gathered.whole.new_empty({0}));
    if (--gathered.users == 0) take_memory(gathered.whole);
  }
}

}  // namespace rankwise
