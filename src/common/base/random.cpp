#include "common/base/random.h"

#include <bit>
#include <cmath>
#include <numbers>

namespace rankwise {

RandomKey RandomKey::with(std::string_view name) const {
  RandomKey key = *this;
  for (const char letter : name) key = key.with(static_cast<unsigned char>(letter));
  return key;
}

double RandomKey::normal(uint64_t index) const {
  const uint64_t draw = bits(index);
  const double radius = (static_cast<double>(draw >> 32) + 0.5) * 0x1p-32;
  const double turn = static_cast<double>(draw & 0xffffffff) * 0x1p-32;
  return std::sqrt(-2 * std::log(radius)) * std::cos(2 * std::numbers::pi * turn);
}

// A Feistel network permutes the next power of four; walking its cycle leads back below `count`.
int64_t RandomKey::permuted(int64_t index, int64_t count) const {
  const int half = static_cast<int>(std::bit_width(static_cast<uint64_t>(count)) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  auto value = static_cast<uint64_t>(index);
  do {
    for (uint64_t round = 0; round < 6; ++round) {
      const uint64_t right = value & mask;
      value = right << half | ((value >> half) ^ (bits(right * 8 + round) & mask));
    }
  } while (value >= static_cast<uint64_t>(count));
  return static_cast<int64_t>(value);
}

}  // namespace rankwise
