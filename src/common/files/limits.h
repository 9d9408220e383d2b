#pragma once

#include <cstdint>
#include <string>

#include "common/base/fail.h"
#include "common/base/shape.h"
#include "common/base/text.h"

namespace rankwise {

/// Tensors and other values in one file.
inline constexpr int64_t kMaxEntries = 1'000'000;
inline constexpr size_t kMaxDimensions = 64;
inline constexpr int64_t kMaxElements = int64_t{1} << 48;

inline void require_entry_count(size_t count, const std::string& what) {
  if (count <= kMaxEntries) return;
  fail("{} holds more than {} tensors and values, which is the limit", what,
       with_commas(kMaxEntries));
}

/// Throws unless `shape`, which a file gave for `what`, is safe to compute with.
inline void require_sane_shape(const Shape& shape, const std::string& what) {
  if (shape.size() > kMaxDimensions) {
    fail("{} has {} dimensions, and the limit is {}", what, shape.size(), kMaxDimensions);
  }
  int64_t room = kMaxElements;
  for (const int64_t length : shape) {
    if (length < 0 || length > room) {
      fail("{} has the impossible shape {}: the file is damaged", what, shape);
    }
    if (length > 0) room /= length;
  }
}

}  // namespace rankwise
