#include "checker/check/state_map.h"

#include <algorithm>

#include "checker/judge/tiling.h"
#include "common/numeric/compare.h"
#include "common/numeric/convert.h"
#include "common/sharding/region.h"

namespace rankwise::check {
namespace {

using Json = nlohmann::json;

const Entry* entry_at(const StateMap& map, const WholeTensor& whole, const Location& location,
                      Role role, int step, const std::string& slot) {
  const Entry& local = *location.local;
  if (!slot.empty() && location.has_idle_state) return nullptr;
  if (role == Role::Weight && whole.is_gathered_late) {
    if (const Entry* gathered = map.candidate->find(Role::Gathered, step, local.rank, local.name))
      return gathered;
  }
  return map.candidate->find(role, step, local.rank,
                             slot.empty() ? local.name : local.name + " " + slot);
}

/// Where a DTensor's gradient lies, if that is otherwise than the DTensor.
std::optional<Shard> own_shard(const WholeTensor& whole, const Location& location,
                               const Entry& entry) {
  auto shard = entry.shard();
  const bool says_where = shard && shard->whole == whole.unsharded_shape() &&
                          entry.fields["shard"] != location.local->fields.value("shard", Json());
  return says_where ? shard : std::nullopt;
}

/// The stored `values` of `entry`, as pieces of its rank's tensor.
std::vector<Piece> pieces_of(const Entry& entry, const TensorView& values) {
  if (!entry.fields.contains("flat"))
    return {{.origin = Shape(values.shape.size()), .values = values}};
  std::vector<Piece> pieces;
  int64_t offset = 0;
  for (const Region& region : entry.regions()) {
    const TensorView run = values.box({offset}, {element_count(region.shape)});
    pieces.push_back(
        {.origin = region.origin,
         .values = TensorView::contiguous(run.data, run.dtype, region.shape, run.owner)});
    offset += run.numel();
  }
  return pieces;
}

Shape moved(Shape origin, const Shape& from, const Shape& to) {
  for (size_t dim = 0; dim < origin.size(); ++dim) origin[dim] += to[dim] - from[dim];
  return origin;
}

}  // namespace

bool WholeTensor::is_covered() const {
  std::vector<Region> uncovered = {Region::whole(shape())};
  for (const Location& location : locations) {
    for (const Region& held : location.local->regions()) {
      for (const Box& box : location.boxes) {
        const auto part = overlap({box.local_origin, box.shape}, held);
        if (!part) continue;
        Shape origin = part->origin_from(box.local_origin);
        std::ranges::transform(origin, box.origin, origin.begin(), std::plus());
        carve(uncovered, {origin, part->shape});
      }
    }
  }
  return uncovered.empty();
}

Shape WholeTensor::unsharded_shape() const {
  const auto own = start->shard();
  return own ? own->whole : shape();
}

std::vector<Box> WholeTensor::boxes_of(const Shard& shard) const {
  const auto own = start->shard();
  if (!own) return shard.boxes();
  std::vector<Box> boxes;
  for (const Box& here : own->boxes()) {
    for (const Box& there : shard.boxes()) {
      if (const auto part = overlap({here.origin, here.shape}, {there.origin, there.shape}))
        boxes.push_back({moved(part->origin, here.origin, here.local_origin),
                         moved(part->origin, there.origin, there.local_origin), part->shape});
    }
  }
  return boxes;
}

ShardedTensor StateMap::read(const WholeTensor& whole, Role role, int step,
                             const std::string& slot) const {
  ShardedTensor tensor{whole.shape()};
  std::map<std::string, TensorView> opened;
  for (const Location& location : whole.locations) {
    const Entry* entry = entry_at(*this, whole, location, role, step, slot);
    if (entry == nullptr) continue;
    const auto shard = own_shard(whole, location, *entry);
    if (!shard && entry->shape() != location.local->shape()) continue;
    const auto [known, is_new] = opened.try_emplace(entry->tensor().digest);
    if (is_new) known->second = candidate->values(*entry);
    tensor.dtype = known->second.dtype;
    for (const Piece& piece : pieces_of(*entry, known->second)) {
      for (const Box& box : shard ? whole.boxes_of(*shard) : location.boxes) {
        const auto part =
            overlap({box.local_origin, box.shape}, {piece.origin, piece.values.shape});
        if (!part) continue;
        tensor.pieces.push_back({entry->rank, moved(part->origin, box.local_origin, box.origin),
                                 piece.values.box(part->origin_from(piece.origin), part->shape),
                                 shard ? shard->term : 0});
      }
    }
  }
  return tensor;
}

bool StateMap::has(const WholeTensor& whole, Role role, int step) const {
  return std::ranges::any_of(whole.locations, [&](const Location& location) {
    const Entry* entry = entry_at(*this, whole, location, role, step, "");
    return entry != nullptr &&
           (entry->shape() == location.local->shape() || own_shard(whole, location, *entry));
  });
}

std::vector<std::pair<const Location*, const Entry*>> StateMap::slots(
    const WholeTensor& whole, int step, const std::string& slot) const {
  std::vector<std::pair<const Location*, const Entry*>> found;
  for (const Location& location : whole.locations) {
    const Entry* entry = entry_at(*this, whole, location, Role::Sketch, step, slot);
    if (entry != nullptr && entry->shape() == location.local->shape() &&
        !own_shard(whole, location, *entry))
      found.emplace_back(&location, entry);
  }
  return found;
}

Entries StateMap::entries(const WholeTensor& whole, Role role, int step,
                          const std::string& slot) const {
  Entries found;
  for (const Location& location : whole.locations) {
    if (const Entry* entry = entry_at(*this, whole, location, role, step, slot))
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

ShardedTensor within_span(ShardedTensor tensor, const Entry& own) {
  if (!own.fields.contains("span")) return tensor;
  const int64_t begin = own.fields["span"].at(0);
  const int64_t end = own.fields["span"].at(1);
  ShardedTensor kept{tensor.shape, tensor.dtype};
  for (const Region& region : regions_of(tensor.shape, begin, end)) {
    for (const Piece& piece : tensor.pieces) {
      if (const auto part = overlap(region, {piece.origin, piece.values.shape})) {
        kept.pieces.push_back({piece.rank, part->origin,
                               piece.values.box(part->origin_from(piece.origin), part->shape),
                               piece.term});
      }
    }
  }
  static constexpr double kZero = 0;
  for (const Range outside : {Range{0, begin}, Range{end, element_count(tensor.shape)}}) {
    for (const Region& region : regions_of(tensor.shape, outside.begin, outside.end)) {
      TensorView zeros = TensorView::contiguous(&kZero, tensor.dtype, region.shape);
      std::ranges::fill(zeros.strides, 0);
      kept.pieces.push_back({own.rank, region.origin, std::move(zeros)});
    }
  }
  return kept;
}

TensorView cut_as(const Entry& entry, const Location& location, const TensorView& whole) {
  ShardedTensor local{entry.shape(), whole.dtype};
  for (const Box& box : location.boxes)
    local.pieces.push_back(
        {.origin = box.local_origin, .values = whole.box(box.origin, box.shape)});
  TensorView values = Tiling(local).read_all();
  if (!entry.fields.contains("flat")) return values;
  std::vector<double> range(element_count(entry.fields.at("shape")));
  to_doubles(values, range, entry.fields["flat"].at("begin").get<int64_t>());
  const Shape length = {std::ssize(range)};
  return view_of_doubles(std::move(range), length);
}

}  // namespace rankwise::check
