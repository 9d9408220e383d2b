#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "rankwise/placement.h"

namespace rankwise {

/// Share `index` of `length` indices dealt to `count` holders in whole units.
inline Range share(int64_t length, int count, int index, int64_t unit = 1) {
  const int64_t units = length / unit;
  const auto start = [&](int64_t i) { return (units / count * i + std::min(i, units % count)); };
  return {start(index) * unit, start(index + 1) * unit};
}

/// The same by halving both the units and the holders, the first half being the larger. So a share
/// among few holders is exactly that of its neighbours among more.
inline Range halved_share(int64_t length, int64_t count, int64_t index, int64_t unit = 1) {
  Range units{0, length / unit};
  while (count > 1) {
    const int64_t first = (count + 1) / 2;
    const int64_t middle = units.begin + (units.size() + 1) / 2;
    units = index < first ? Range{units.begin, middle} : Range{middle, units.end};
    count = index < first ? first : count - first;
    if (index >= first) index -= first;
  }
  return {units.begin * unit, units.end * unit};
}

inline std::vector<int64_t> share_sizes(int64_t length, int count, int64_t unit = 1) {
  std::vector<int64_t> sizes(count);
  for (int i = 0; i < count; ++i) sizes[i] = share(length, count, i, unit).size();
  return sizes;
}

/// An early piece and a late one, so that under causal attention all holders have the same work.
inline std::array<Range, 2> zigzag_pieces(int64_t length, int count, int index) {
  return {share(length, 2 * count, index), share(length, 2 * count, 2 * count - 1 - index)};
}

/// What is left of `shard` for holder `index` of `split`.
Shard narrowed(Shard shard, const Split& split, int index);

/// The shard that is all of a tensor.
Shard whole_shard(const Shape& whole);

}  // namespace rankwise
