#pragma once

#include <cstddef>
#include <cstring>
#include <limits>

#include "common/numeric/view.h"

namespace rankwise {

static_assert(std::numeric_limits<long double>::digits >= 64 &&
                  std::numeric_limits<long double>::max_exponent >= 16384,
              "a long double must hold any 64-bit integer, and the square of any double");

/// The `T` at an address that need not be aligned.
template <typename T>
T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

/// The exact value of one element.
long double element_value(const std::byte* address, DType dtype);

/// Converts `count` adjacent elements, without SIMD.
void widen_elements(const std::byte* data, DType dtype, size_t count, double* out);

}  // namespace rankwise
