#pragma once

#include <cstdint>

#include "engine/kernels/simd/elements.h"

namespace rankwise::simd {

/// The sum of a matrix's rows, from first to last.
void sum_rows(Elements x, int64_t rows, int64_t width, float* sum);

/// Leaves the sum of `count` rows in the first: that of their first half, which is the larger, plus
/// that of the second, and so on down.
void add_in_halves(float* terms, int64_t count, int64_t width);

/// `to += from`
void add_to(float* to, const float* from, int64_t count);

/// Of those that are numbers. Minus infinity if there are none.
float greatest(Elements x, int64_t count);

/// Writes exp(x - shift), and returns its sum.
float shifted_exponentials(Elements x, float shift, float* y, int64_t count);

/// Summed in fp64, in an order that depends on the instruction set.
double sum_of_squares(const float* values, int64_t count);

/// Infinite if any is not finite.
float greatest_magnitude(const float* values, int64_t count);

/// Rounds each square, times `scale`, to a whole number below 2^`kGridBits`, and sums those
/// exactly.
inline constexpr int kGridBits = 51;
unsigned __int128 sum_of_squares_on_grid(const float* values, int64_t count, double scale);

}  // namespace rankwise::simd
