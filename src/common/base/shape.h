#pragma once

#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

namespace rankwise {

using Shape = std::vector<int64_t>;

inline int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

}  // namespace rankwise
