#include "common/numeric/chunks.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>

#include "common/base/openmp.h"
#include "common/numeric/walk.h"

namespace rankwise {
namespace {

constexpr int64_t kLeastLength = 128 * kBlock;
constexpr int64_t kMostChunks = 256;

// GNU's OpenMP hangs in the child of a process that has used it.
const pid_t kLoadingProcess = getpid();

}  // namespace

Chunks::Chunks(int64_t count)
    : count_(count), length_(std::max(kLeastLength, (count / kMostChunks / kBlock + 1) * kBlock)) {}

void Chunks::for_each(const std::function<void(int64_t, int64_t, int64_t)>& work) const {
  const int64_t chunks = size();
  std::atomic<int64_t> next = 0;
  run_on_team(getpid() == kLoadingProcess ? static_cast<int>(chunks) : 1, [&](int, int) {
    for (int64_t i = next++; i < chunks; i = next++) {
      work(i, i * length_, std::min(count_, (i + 1) * length_));
    }
  });
}

}  // namespace rankwise
