#pragma once

#include <cstddef>
#include <cstdint>

#include "common/numeric/compare.h"

// The inner loops, compiled for each instruction set and chosen at run time.
namespace rankwise::simd {

/// A `Comparison` of one block in plain fp64. A value that is not finite spoils the squares.
struct Sums {
  double candidate_squares;
  double reference_squares;
  double difference_squares;
  double difference_dot_reference;
  double greatest_outside;
  int64_t outside;
};

/// Whether `sums` reads this dtype.
bool reads(DType dtype);

/// Both sides are `count` adjacent elements of `dtype`; a stepped tolerance needs Float64.
Sums sums(const std::byte* candidate, const std::byte* reference, DType dtype, size_t count,
          const Tolerance& tolerance);

/// Converts `count` adjacent elements of any dtype.
void widen(const std::byte* data, DType dtype, size_t count, double* out);

}  // namespace rankwise::simd
