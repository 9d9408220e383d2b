#pragma once

#include <cstdint>

// Intel's matrix registers, which Highway does not cover.
namespace rankwise::simd::amx {

/// A register holds as many rows as a row holds words, which are pairs of bf16 numbers.
inline constexpr int64_t kRegisterSide = 16;
/// A tile of the result fills four registers.
inline constexpr int64_t kTileSide = 2 * kRegisterSide;

/// Whether the CPU has them, and the operating system lets this process use them.
bool is_usable();

/// A thread may multiply while it holds one.
struct Registers {
  Registers();
  ~Registers();
  Registers(const Registers&) = delete;
  Registers& operator=(const Registers&) = delete;
};

/// Each row of `left` has `words` adjacent words, a multiple of `kRegisterSide`. In `right`, the
/// columns of each word are adjacent.
void multiply_tile(const float* left, int64_t left_stride, const float* right, int64_t words,
                   float* result, int64_t result_stride);

}  // namespace rankwise::simd::amx
