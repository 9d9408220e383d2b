#pragma once

#include <cstdint>
#include <functional>

namespace rankwise {

/// How `count` elements are cut up for threads. It depends on nothing else, so neither do sums.
class Chunks {
 public:
  explicit Chunks(int64_t count);

  int64_t size() const { return (count_ + length_ - 1) / length_; }
  /// Calls `work(chunk, first, last)` for each, on OpenMP's threads.
  void for_each(const std::function<void(int64_t, int64_t, int64_t)>& work) const;

 private:
  int64_t count_;
  int64_t length_;
};

}  // namespace rankwise
