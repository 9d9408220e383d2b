#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <string_view>
#include <tuple>

#include "checker/trace/format.h"

namespace rankwise::collective_log {

/// Writes one rank's log through a shared mapping, so whatever ends the process, the log is whole.
/// Any thread may call it. Once it is open it never throws: on a full disk the log just stops.
class Writer {
 public:
  struct Options {
    int rank = 0;
    int world = 0;
    /// Replaces that rank's log there. If empty, the log is kept in memory, which forked children
    /// share.
    std::filesystem::path folder;
    uint64_t volume_bytes = 4 << 20;
  };

  /// Where a call was written.
  struct Position {
    uint64_t volume = 0;
    uint64_t offset = 0;
    uint32_t group = 0;
  };

  explicit Writer(const Options& options);
  ~Writer();
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;

  Position begin(const Call& call);
  /// Of the backend's `error`, the first line is kept.
  void mark(const Position& position, Status status, std::string_view error = {});
  /// Tells whom a receive from any rank heard from, by local rank.
  void set_source(const Position& position, int local_rank);
  /// Safe in a signal handler.
  void set_ending(Ending ending);

  /// Whether its file has been removed or replaced.
  bool is_orphaned() const;
  std::string_view bytes() const;

 private:
  using Lane = std::tuple<uint32_t, Direction, int, int>;

  Header& header() const { return *reinterpret_cast<Header*>(memory_); }
  Entry* entry_at(const Position& position) const;
  uint32_t number_of(const GroupInfo& group);
  bool try_to_write(const Call& call, uint32_t group, Position& position);
  template <typename Key, typename Encode>
  bool define(RecordKind kind, std::map<Key, uint32_t>& known, const Key& key, Encode encode,
              uint32_t& id);
  bool append(const void* head, uint64_t head_bytes, std::string_view text);
  bool reserve(uint64_t file_bytes);
  void open_next_volume();

  std::mutex mutex_;
  int file_ = -1;
  char* memory_ = nullptr;
  uint64_t capacity_;
  uint64_t volume_ = 0;

  std::map<GroupInfo, uint32_t> group_numbers_;
  std::vector<const GroupInfo*> groups_;
  std::map<Lane, uint64_t> sequences_;
  // What the current volume has defined.
  std::map<uint32_t, uint32_t> group_ids_;
  std::map<Arguments, uint32_t> argument_ids_;
  std::map<std::string, uint32_t> frame_ids_;
};

}  // namespace rankwise::collective_log
