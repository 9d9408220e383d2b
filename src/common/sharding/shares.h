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
