#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>
#include <utility>

namespace rankwise {

/// Large blocks out of one stretch of address space, by best fit. Memory is touched only when it
/// is first used, and is kept until the arena ends. Threads may share it.
class Arena {
 public:
  /// If the system refuses that much address space, every allocation fails.
  explicit Arena(size_t capacity);
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  /// Aligned to 64 bytes, or null if there is no room.
  void* allocate(size_t bytes);
  void release(void* block);
  bool owns(const void* block) const { return block >= start_ && block < start_ + capacity_; }

  /// The most bytes that were in use at once since the last call, which begins with those now.
  size_t take_peak();

 private:
  void add_gap(std::byte* start, size_t size);
  void remove_gap(std::map<std::byte*, size_t>::iterator gap);

  std::byte* start_ = nullptr;
  size_t capacity_ = 0;
  size_t used_ = 0;
  size_t peak_ = 0;
  std::mutex mutex_;
  std::map<std::byte*, size_t> gaps_;
  std::set<std::pair<size_t, std::byte*>> gaps_by_size_;
  std::unordered_map<void*, size_t> blocks_;
};

}  // namespace rankwise
