#include "checker/check/sketch.h"

#include <algorithm>
#include <span>
#include <vector>

#include "common/numeric/convert.h"

namespace rankwise::check {
namespace {

constexpr int64_t kBuckets = 256;

/// SplitMix64's output function.
uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

}  // namespace

int64_t sketch_size(int64_t elements) { return std::min(elements, kBuckets); }

TensorView sketch_of(const TensorView& values) {
  const int64_t count = values.numel();
  if (count <= kBuckets) return view_of_doubles(to_doubles(values), {count});
  std::vector<double> sums(kBuckets);
  std::vector<double> block(1 << 12);
  for (int64_t first = 0; first < count; first += std::ssize(block)) {
    const auto part = std::span(block).first(std::min<int64_t>(std::ssize(block), count - first));
    to_doubles(values, part, first);
    for (int64_t i = 0; i < std::ssize(part); ++i) {
      const uint64_t hash = mix(first + i + 1);
      sums[hash % kBuckets] += (1 - 2 * static_cast<double>(hash >> 63)) * part[i];
    }
  }
  return view_of_doubles(std::move(sums), {kBuckets});
}

}  // namespace rankwise::check
