#pragma once

#include <hwy/aligned_allocator.h>

#include <cstdint>
#include <new>

namespace rankwise::simd {

/// Memory that a thread keeps from one call of a kernel to the next.
class Scratch {
 public:
  float* take(int64_t count) {
    if (count <= size_) return values_.get();
    auto larger = hwy::AllocateAligned<float>(count);
    if (!larger) throw std::bad_alloc();
    values_ = std::move(larger);
    size_ = count;
    return values_.get();
  }

 private:
  hwy::AlignedFreeUniquePtr<float[]> values_;
  int64_t size_ = 0;
};

}  // namespace rankwise::simd
