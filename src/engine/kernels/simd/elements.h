#pragma once

#include <cstdint>

namespace rankwise::simd {

/// Consecutive fp32 or bf16 elements. Kernels compute in fp32, and convert on the way in and out,
/// which saves a pass through memory for each.
struct Elements {
  void* data = nullptr;
  bool is_bf16 = false;

  Elements operator+(int64_t count) const {
    return {static_cast<char*>(data) + count * (is_bf16 ? 2 : 4), is_bf16};
  }
};

}  // namespace rankwise::simd
