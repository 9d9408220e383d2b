#pragma once

#include <ATen/Parallel.h>

#include <algorithm>
#include <cstdint>

#include "common/base/openmp.h"

namespace rankwise {

/// Calls `work(begin, end)` on equal ranges of `count` items, at least about `grain` long. Unlike
/// `at::parallel_for`, it runs on torch's threads whichever compiler built Rankwise.
template <typename Work>
void parallel_for(int64_t count, int64_t grain, const Work& work) {
  const int64_t ranges =
      std::min<int64_t>(at::get_num_threads(), (count - 1) / std::max<int64_t>(grain, 1) + 1);
  run_on_team(static_cast<int>(ranges), [&](int thread, int threads) {
    const int64_t length = (count + threads - 1) / threads;
    const int64_t begin = thread * length;
    if (begin < count) work(begin, std::min(count, begin + length));
  });
}

}  // namespace rankwise
