#include "common/base/arena.h"

#include <sys/mman.h>

#include <algorithm>

namespace rankwise {

Arena::Arena(size_t capacity) {
  void* start = mmap(nullptr, capacity, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return;
  madvise(start, capacity, MADV_HUGEPAGE);  // only a hint, so its failure does not matter
  start_ = static_cast<std::byte*>(start);
  capacity_ = capacity;
  add_gap(start_, capacity);
}

Arena::~Arena() {
  if (start_ != nullptr) munmap(start_, capacity_);
}

void Arena::add_gap(std::byte* start, size_t size) {
  gaps_.emplace(start, size);
  gaps_by_size_.emplace(size, start);
}

void Arena::remove_gap(std::map<std::byte*, size_t>::iterator gap) {
  gaps_by_size_.erase({gap->second, gap->first});
  gaps_.erase(gap);
}

void* Arena::allocate(size_t bytes) {
  if (bytes > capacity_) return nullptr;
  const size_t size = (std::max<size_t>(bytes, 1) + 63) / 64 * 64;
  const std::scoped_lock lock(mutex_);
  const auto best = gaps_by_size_.lower_bound({size, nullptr});
  if (best == gaps_by_size_.end()) return nullptr;
  const auto [room, start] = *best;
  remove_gap(gaps_.find(start));
  if (room > size) add_gap(start + size, room - size);
  blocks_.emplace(start, size);
  peak_ = std::max(peak_, used_ += size);
  return start;
}

size_t Arena::take_peak() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(peak_, used_);
}

void Arena::release(void* block) {
  const std::scoped_lock lock(mutex_);
  auto* start = static_cast<std::byte*>(block);
  size_t size = blocks_.extract(block).mapped();
  used_ -= size;
  if (const auto after = gaps_.find(start + size); after != gaps_.end()) {
    size += after->second;
    remove_gap(after);
  }
  if (auto before = gaps_.lower_bound(start); before != gaps_.begin()) {
    if (--before; before->first + before->second == start) {
      start = before->first;
      size += before->second;
      remove_gap(before);
    }
  }
  add_gap(start, size);
}

}  // namespace rankwise
