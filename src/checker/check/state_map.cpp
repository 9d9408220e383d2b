#include "checker/check/state_map.h"

#include <algorithm>

#include "common/numeric/compare.h"
#include "common/sharding/region.h"

namespace rankwise::check {
namespace {

using Json = nlohmann::json;

const Entry* entry_at(const RunLog& run, const Location& location, Role role, int step,
                      const std::string& slot) {
  const Entry& local = *location.local;
  return run.find(role, step, local.rank, slot.empty() ? local.name : local.name + " " + slot);
}

}  // namespace

Shape WholeTensor::unsharded_shape() const {
  const auto own = start->shard();
  return own ? own->whole : shape();
}

std::vector<Box> WholeTensor::boxes_of(const Shard& shard) const {
  const auto own = start->shard();
  if (!own) return shard.boxes();
  const auto moved = [](const Region& part, const Box& box) {
    Shape origin = part.origin_from(box.origin);
    std::ranges::transform(origin, box.local_origin, origin.begin(), std::plus());
    return origin;
  };
  std::vector<Box> boxes;
  for (const Box& here : own->boxes()) {
    for (const Box& there : shard.boxes()) {
      if (const auto part = overlap({here.origin, here.shape}, {there.origin, there.shape}))
        boxes.push_back({moved(*part, here), moved(*part, there), part->shape});
    }
  }
  return boxes;
}

ShardedTensor StateMap::read(const WholeTensor& whole, Role role, int step,
                             const std::string& slot) const {
  ShardedTensor tensor{whole.shape()};
  std::map<std::string, TensorView> opened;
  for (const Location& location : whole.locations) {
    const Entry* entry = entry_at(*candidate, location, role, step, slot);
    if (entry == nullptr) continue;
    // A DTensor's gradient may lie otherwise than the DTensor.
    const auto shard = entry->shard();
    const bool says_where = shard && shard->whole == whole.unsharded_shape() &&
                            entry->fields["shard"] != location.local->fields.value("shard", Json());
    if (!says_where && entry->tensor().shape != location.local->tensor().shape) continue;
    const auto [known, is_new] = opened.try_emplace(entry->tensor().digest);
    if (is_new) known->second = candidate->values(*entry);
    tensor.dtype = known->second.dtype;
    for (const Box& box : says_where ? whole.boxes_of(*shard) : location.boxes) {
      tensor.pieces.push_back({entry->rank, box.origin,
                               known->second.box(box.local_origin, box.shape),
                               says_where ? shard->term : 0});
    }
  }
  return tensor;
}

Entries StateMap::entries(const WholeTensor& whole, Role role, int step,
                          const std::string& slot) const {
  Entries found;
  for (const Location& location : whole.locations) {
    if (const Entry* entry = entry_at(*candidate, location, role, step, slot))
      found.push_back(entry);
  }
  return found;
}

bool StateMap::changes(const WholeTensor& whole, int step) const {
  const auto digest = [](const Entry* entry) { return entry->tensor().digest; };
  return !std::ranges::equal(entries(whole, whole.role, step), entries(whole, whole.role, step - 1),
                             {}, digest, digest);
}

const WholeTensor* StateMap::find(int reference_rank, const std::string& name) const {
  const auto found = index_by_name.find({reference_rank, name});
  return found == index_by_name.end() ? nullptr : &tensors[found->second];
}

bool is_constant(const TensorView& values) {
  TensorView first = values;
  std::ranges::fill(first.strides, 0);
  return identical(values, first);
}

}  // namespace rankwise::check
