#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/shape.h"

namespace rankwise {

/// A rectangular part of a tensor.
struct Region {
  Shape origin;
  Shape shape;

  static Region whole(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }

  /// The origin, counted from `other`.
  Shape origin_from(const Shape& other) const;
  /// Whether it lies within a tensor of shape `whole`, whatever numbers it holds.
  bool lies_within(const Shape& whole) const;
  /// "[0:4, 8:16]"
  std::string text() const;
};

/// How far two tensors of as many dimensions both reach.
Shape common_extent(Shape a, const Shape& b);

/// What the two share, unless that is nothing.
std::optional<Region> overlap(const Region& a, const Region& b);

/// The elements from `begin` up to `end`, in row-major order, as regions in that order.
std::vector<Region> regions_of(const Shape& shape, int64_t begin, int64_t end);

/// Removes `cut` from `regions`, which are disjoint and stay so. Returns the parts that it took.
std::vector<Region> carve(std::vector<Region>& regions, const Region& cut);

}  // namespace rankwise
