#pragma once

#include <cstdint>
#include <string_view>

namespace rankwise {

/// A counter-based generator: each draw is a pure function of the key and an index, so any rank
/// can draw any part of a whole tensor.
class RandomKey {
 public:
  explicit RandomKey(uint64_t seed) : key_(mix(seed)) {}

  RandomKey with(uint64_t number) const { return RandomKey(bits(number)); }
  RandomKey with(std::string_view name) const;

  uint64_t bits(uint64_t index) const { return mix(key_ + (index + 1) * 0x9e3779b97f4a7c15); }
  /// From the standard normal distribution.
  double normal(uint64_t index) const;
  /// Where `index` goes in a permutation of `count` indices, which is never stored.
  int64_t permuted(int64_t index, int64_t count) const;

 private:
  /// SplitMix64's finalizer (Steele, Lea and Flood, 2014).
  static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  uint64_t key_;
};

}  // namespace rankwise
