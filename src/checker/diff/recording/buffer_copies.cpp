#include "checker/diff/recording/buffer_copies.h"

#include <algorithm>
#include <iterator>
#include <set>

#include "common/sharding/shares.h"

namespace rankwise::recording {
namespace {

/// Nothing if it is whole. A copy of a weight that was cut by hand lies as that weight does.
std::optional<Shard> shard_of(const Pairing& pairing, const Entry& copy) {
  if (copy.shard || !copy.is_weight) return copy.shard;
  const Holding* holding = original_of(pairing, copy).second;
  if (holding == nullptr || holding->initial->shape != copy.shape ||
      holding->shard.whole == copy.shape)
    return std::nullopt;
  return holding->shard;
}

}  // namespace

Entries first_buffers(const Run& run) {
  std::set<std::pair<int, std::string>> seen;
  Entries firsts;
  for (const Entry& entry : run.entries()) {
    // An observer's buffers are empty until its first batch.
    if (entry.role == Role::Buffer && element_count(entry.shape) > 0 &&
        seen.emplace(entry.rank, entry.name).second)
      firsts.push_back(&entry);
  }
  return firsts;
}

const Entry* at_step(const Run& run, const Entry* first, int step) {
  for (; step >= first->step; --step) {
    if (const Entry* entry = run.find(Role::Buffer, step, first->rank, first->name)) return entry;
  }
  return nullptr;
}

std::pair<const Weight*, const Holding*> original_of(const Pairing& pairing, const Entry& copy) {
  const std::string name = pairing.candidate.bare(copy.name);
  const std::string in_model = name.substr(name.find('.') + 1);
  for (const Weight& weight : pairing.weights) {
    for (const Holding& holding : weight.holdings) {
      if (holding.initial->rank == copy.rank &&
          pairing.candidate.bare(holding.initial->name) == in_model)
        return {&weight, &holding};
    }
  }
  return {};
}

ShardedTensor joined(const Pairing& pairing, const Entries& firsts, const Shape& shape, int step) {
  const Run& run = pairing.candidate;
  ShardedTensor tensor{shape};
  for (const Entry* first : firsts) {
    const Entry* entry = at_step(run, first, step);
    if (entry == nullptr) continue;
    const bool is_whole = !entry->shard && entry->shape == shape;
    const Shard shard =
        (is_whole ? std::nullopt : shard_of(pairing, *entry)).value_or(whole_shard(entry->shape));
    tensor.dtype = entry->dtype;
    if (shard.whole == shape) tensor.add(entry->rank, shard, run.values(*entry));
  }
  return tensor;
}

Entries stale_copies(const Pairing& pairing, const Entries& firsts, int step) {
  const auto changed_in = [&](const Entry* first) {
    const Entry* entry = at_step(pairing.candidate, first, step);
    return entry == nullptr ? -1 : entry->step;
  };
  int latest = 0;
  for (const Entry* first : firsts) latest = std::max(latest, changed_in(first));
  Entries stale;
  std::ranges::copy_if(firsts, std::back_inserter(stale), [&](const Entry* first) {
    return first->is_of_untrained_model() && changed_in(first) < latest &&
           !shard_of(pairing, *first);
  });
  return stale;
}

bool is_in_use(const Run& run, const Entry* first, int step) {
  bool is_called_in_every_step = true;
  for (int at = 1; at <= run.steps(); ++at) {
    const bool is_called = run.calls(first->rank, first->model, at);
    if (is_called && at > step && at_step(run, first, at) == at_step(run, first, step)) return true;
    is_called_in_every_step &= is_called;
  }
  // It will then be called in the next step too, which may not have been recorded.
  return is_called_in_every_step && step == run.steps();
}

}  // namespace rankwise::recording
