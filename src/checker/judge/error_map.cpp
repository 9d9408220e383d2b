#include <algorithm>
#include <cmath>
#include <limits>

#include "checker/judge/diagnose.h"
#include "checker/judge/tiling.h"

namespace rankwise {

ErrorMap map_error(const ShardedTensor& candidate, const ShardedTensor& reference) {
  constexpr int64_t kMostCells = 48;
  const Shape& shape = reference.shape;
  const int64_t count = element_count(shape);
  if (count == 0) return {.shape = shape};
  const int64_t width = shape.empty() ? 1 : shape.back();
  const int64_t height = count / width;
  ErrorMap map{.shape = shape,
               .rows = static_cast<int>(std::min(height, kMostCells)),
               .columns = static_cast<int>(std::min(width, kMostCells))};
  map.cells.resize(static_cast<size_t>(map.rows) * map.columns);

  std::vector<int64_t> sizes(map.cells.size());
  double reference_squares = 0;
  const auto add_block = [&](int64_t first, auto ours, auto theirs) {
    for (int64_t i = 0; i < std::ssize(ours); ++i) {
      const int64_t row = (first + i) / width * map.rows / height;
      const int64_t cell = row * map.columns + (first + i) % width * map.columns / width;
      ++sizes[cell];
      if (std::isfinite(theirs[i])) reference_squares += theirs[i] * theirs[i];
      if (ours[i] == theirs[i] || (std::isnan(ours[i]) && std::isnan(theirs[i]))) continue;
      const double square = (ours[i] - theirs[i]) * (ours[i] - theirs[i]);
      map.cells[cell] += std::isnan(square) ? std::numeric_limits<double>::infinity() : square;
    }
    return true;
  };
  for_each_block(Tiling(candidate), Tiling(reference), add_block);

  const double typical = reference_squares > 0 ? reference_squares / count : 1;
  for (size_t cell = 0; cell < sizes.size(); ++cell) {
    map.cells[cell] = std::sqrt(map.cells[cell] / sizes[cell] / typical);
  }
  return map;
}

}  // namespace rankwise
