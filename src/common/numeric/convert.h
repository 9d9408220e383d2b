#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "common/numeric/view.h"

namespace rankwise {

/// Fills `out` with the elements of `view` in row-major order, from element `first` on.
void to_doubles(const TensorView& view, std::span<double> out, int64_t first = 0);
std::vector<double> to_doubles(const TensorView& view);

/// The same, but keeps their dtype: `out` takes a whole number of elements.
void to_bytes(const TensorView& view, std::span<std::byte> out, int64_t first = 0);

/// A view that owns `values`.
TensorView view_of_doubles(std::vector<double> values, Shape shape);

/// `view` times `factor`, in fp64; for a factor of 1, `view` itself.
TensorView scaled(const TensorView& view, double factor);

/// `a` less `b`, in fp64. They have one shape.
TensorView difference(const TensorView& a, const TensorView& b);

}  // namespace rankwise
