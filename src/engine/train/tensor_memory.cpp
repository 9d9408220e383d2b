#include "engine/train/tensor_memory.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <unistd.h>

#include "common/base/arena.h"

namespace rankwise {
namespace {

constexpr size_t kLeastBytes = 1 << 15;

// Never destroyed, because tensors may outlive any static object.
Arena& arena() {
  static auto* const instance = new Arena(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  return *instance;
}

void release(void* block) { arena().owns(block) ? arena().release(block) : c10::free_cpu(block); }

struct ArenaAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* block = bytes >= kLeastBytes ? arena().allocate(bytes) : nullptr;
    if (block == nullptr) block = c10::alloc_cpu(bytes);
    return {block, block, release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }
};

}  // namespace

void keep_tensor_memory() {
  static auto* const allocator = new ArenaAllocator;
  c10::SetCPUAllocator(allocator);
}

int64_t peak_tensor_memory(const std::function<void()>& work) {
  arena().take_peak();
  const size_t before = arena().take_peak();
  work();
  return static_cast<int64_t>(arena().take_peak() - before);
}

}  // namespace rankwise
