#include "common/weights/dtensor.h"

#include <algorithm>
#include <vector>

#include "common/sharding/shares.h"

namespace rankwise {
namespace {

using pickle::Type;
using pickle::Value;
using Ranges = std::vector<Range>;

constexpr int64_t kMostRanks = 1 << 20;
constexpr int64_t kMostBoxes = 1 << 12;
constexpr size_t kMostMeshDimensions = 16;

/// A number of ranks, or the product of a tuple of them; 0 for anything else.
int64_t ranks_in(const Value* value) {
  if (value == nullptr) return 0;
  if (value->type == Type::Int) return std::clamp<int64_t>(value->integer, 0, kMostRanks);
  if (!value->is_sequence() || value->items.size() > kMostMeshDimensions) return 0;
  int64_t ranks = 1;
  for (const Value* item : value->items) {
    ranks = std::min(ranks * (item->type == Type::Int ? ranks_in(item) : 0), kMostRanks);
  }
  return ranks;
}

/// Older versions of torch keep the mesh as a tensor of ranks, and newer ones as a layout.
int64_t mesh_size(const Value& mesh, size_t dim) {
  const auto item = [&](const Value* list) {
    return list != nullptr && dim < list->items.size() ? list->items[dim] : nullptr;
  };
  if (const Value* layout = mesh.find("_layout")) {
    const Value* axis = item(layout->find("axes"));
    return ranks_in(axis != nullptr ? axis->find("shape") : item(layout->find("shape")));
  }
  const Value* ranks = mesh.find("mesh");
  return ranks != nullptr && ranks->arguments().size() > 2 ? ranks_in(item(ranks->arguments()[2]))
                                                           : 0;
}

int world_of(const Value& mesh) {
  const Value* ranks = mesh.find("_flatten_rank_map");
  if (ranks == nullptr) ranks = mesh.find("_flatten_mesh_list");
  if (ranks == nullptr || ranks->items.empty()) return 1;
  return static_cast<int>(ranks_in(ranks->items.back())) + 1;
}

/// Part `index` of `count`, as `torch.chunk` cuts the indices that `ranges` list.
Ranges chunk(const Ranges& ranges, int64_t count, int64_t index) {
  int64_t length = 0;
  for (const Range& range : ranges) length += range.size();
  const int64_t size = (length + count - 1) / count;
  Ranges part;
  int64_t before = 0;
  for (const Range& range : ranges) {
    const int64_t begin = std::max<int64_t>(index * size - before, 0);
    const int64_t end = std::min((index + 1) * size - before, range.size());
    if (begin < end) part.push_back({range.begin + begin, range.begin + end});
    before += range.size();
  }
  return part;
}

/// Whether each dimension is split by the mesh's dimensions from left to right.
bool has_default_order(const Value& spec) {
  const Value* order = spec.find("shard_order");
  return order == nullptr || std::ranges::all_of(order->items, [](const Value* entry) {
           return entry->arguments().size() == 2 &&
                  std::ranges::is_sorted(entry->arguments()[1]->items, {}, &Value::integer);
         });
}

}  // namespace

std::optional<RankShard> locate_dtensor(const Value& spec, const Shape& whole,
                                        const TensorView& local) {
  const Value* mesh = spec.find("mesh");
  const Value* placements = spec.find("placements");
  const Value* coordinates = mesh == nullptr ? nullptr : mesh->find("_coordinate_on_dim");
  if (placements == nullptr || coordinates == nullptr || !has_default_order(spec) ||
      !coordinates->is_sequence() || coordinates->items.size() != placements->items.size() ||
      placements->items.size() > kMostMeshDimensions) {
    return std::nullopt;
  }
  Shard shard = whole_shard(whole);
  int64_t boxes = 1;
  for (size_t axis = 0; axis < placements->items.size(); ++axis) {
    const Value& placement = *placements->items[axis];
    const std::string kind = placement.class_name();
    if (kind.ends_with(".Replicate")) continue;
    const Value* dim = placement.find("dim");
    const int64_t blocks = kind.ends_with("._StridedShard")
                               ? ranks_in(placement.find("split_factor"))
                               : int64_t{kind.ends_with(".Shard")};
    const int64_t size = mesh_size(*mesh, axis);
    const int64_t index = coordinates->items[axis]->integer;
    boxes *= blocks;
    if (blocks == 0 || boxes > kMostBoxes || index < 0 || index >= size || dim == nullptr ||
        dim->integer < 0 || dim->integer >= std::ssize(whole)) {
      return std::nullopt;
    }
    Ranges kept;
    for (int64_t block = 0; block < blocks; ++block) {
      const Ranges part = chunk(chunk(shard.ranges[dim->integer], blocks, block), size, index);
      kept.insert(kept.end(), part.begin(), part.end());
    }
    shard.ranges[dim->integer] = std::move(kept);
  }
  if (shard.local_shape() != local.shape) return std::nullopt;
  return RankShard{std::move(shard), local, world_of(*mesh)};
}

}  // namespace rankwise
