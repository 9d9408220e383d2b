#include "common/sharding/region.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

namespace rankwise {

Shape Region::origin_from(const Shape& other) const {
  Shape relative = origin;
  for (size_t d = 0; d < relative.size(); ++d) relative[d] -= other[d];
  return relative;
}

bool Region::lies_within(const Shape& whole) const {
  if (origin.size() != whole.size() || shape.size() != whole.size()) return false;
  for (size_t d = 0; d < whole.size(); ++d) {
    if (origin[d] < 0 || shape[d] < 0 || shape[d] > whole[d] - origin[d]) return false;
  }
  return true;
}

std::string Region::text() const {
  std::vector<std::string> ranges;
  ranges.reserve(origin.size());
  for (size_t d = 0; d < origin.size(); ++d) {
    ranges.push_back(fmt::format("{}:{}", origin[d], origin[d] + shape[d]));
  }
  return fmt::format("[{}]", fmt::join(ranges, ", "));
}

Shape common_extent(Shape a, const Shape& b) {
  for (size_t d = 0; d < a.size(); ++d) a[d] = std::min(a[d], b[d]);
  return a;
}

std::optional<Region> overlap(const Region& a, const Region& b) {
  const auto begin = [&](size_t d) { return std::max(a.origin[d], b.origin[d]); };
  const auto end = [&](size_t d) {
    return std::min(a.origin[d] + a.shape[d], b.origin[d] + b.shape[d]);
  };
  for (size_t d = 0; d < a.origin.size(); ++d) {
    if (begin(d) >= end(d)) return std::nullopt;
  }
  Region shared = a;
  for (size_t d = 0; d < a.origin.size(); ++d) {
    shared.origin[d] = begin(d);
    shared.shape[d] = end(d) - begin(d);
  }
  return shared;
}

std::vector<Region> regions_of(const Shape& shape, int64_t begin, int64_t end) {
  if (shape.empty()) return std::vector<Region>(begin < end ? 1 : 0);
  std::vector<Region> regions;
  while (begin < end) {
    // As many whole slices as fit, along the outermost dimension at whose edge `begin` lies.
    Region& region = regions.emplace_back(Region::whole(shape));
    int64_t slice = element_count(shape);
    for (size_t dim = 0;; ++dim) {
      slice /= shape[dim];
      region.origin[dim] = begin / slice % shape[dim];
      region.shape[dim] = 1;
      if (begin % slice != 0 || end - begin < slice) continue;
      region.shape[dim] = std::min((end - begin) / slice, shape[dim] - region.origin[dim]);
      begin += region.shape[dim] * slice;
      break;
    }
  }
  return regions;
}

std::vector<Region> carve(std::vector<Region>& regions, const Region& cut) {
  std::vector<Region> taken;
  std::vector<Region> left;
  for (Region& region : regions) {
    const auto shared = overlap(region, cut);
    if (!shared) {
      left.push_back(std::move(region));
      continue;
    }
    // Peels off what lies before and after the shared part, one dimension at a time.
    for (size_t d = 0; d < region.origin.size(); ++d) {
      const auto keep = [&](int64_t begin, int64_t end) {
        if (begin == end) return;
        Region& slab = left.emplace_back(region);
        slab.origin[d] = begin;
        slab.shape[d] = end - begin;
      };
      keep(region.origin[d], shared->origin[d]);
      keep(shared->origin[d] + shared->shape[d], region.origin[d] + region.shape[d]);
      region.origin[d] = shared->origin[d];
      region.shape[d] = shared->shape[d];
    }
    taken.push_back(*shared);
  }
  regions = std::move(left);
  return taken;
}

}  // namespace rankwise
