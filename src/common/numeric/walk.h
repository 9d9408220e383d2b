#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "common/numeric/view.h"

namespace rankwise {

/// Elements that are handled at once: few enough that their copies stay in the nearest cache.
inline constexpr int64_t kBlock = 2048;

/// Room for a block of any dtype.
using BlockBuffer = std::array<std::byte, kBlock * sizeof(double)>;

/// Reaches the elements of a view by their position in row-major order.
class Walk {
 public:
  explicit Walk(const TensorView& view);

  /// Copies `count` elements, from position `first` on.
  void copy(int64_t first, int64_t count, std::byte* out) const;
  /// The same elements where they lie, if they are adjacent there, or else copied to `buffer`.
  const std::byte* adjacent(int64_t first, int64_t count, BlockBuffer& buffer) const;

 private:
  struct Dimension {
    int64_t length = 1;
    /// In bytes.
    int64_t stride = 0;
  };
  const std::byte* address(int64_t position) const;

  const std::byte* data_;
  int64_t width_;
  // Dimensions that continue one another are merged, so a contiguous view is one row.
  Dimension row_;
  /// Innermost first.
  std::vector<Dimension> outer_;
};

/// The index of row-major position `position`.
Shape unravel(int64_t position, const Shape& shape);

}  // namespace rankwise
