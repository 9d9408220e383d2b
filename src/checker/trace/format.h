#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "checker/trace/call.h"

// A rank's log, little-endian, is a Header and then up to four volumes of equal capacity. The first
// volume is kept and the others are reused in turn, so a long run leaves its first calls and its
// last. A volume is a sequence of records, each a Definition or an Entry, and stands alone: entries
// refer to the definitions before them in that volume, numbered from 0 within their kind.
//
// Version 1 lacks errors, new groups, and the line numbers at the end of a frame.

namespace rankwise::collective_log {

constexpr std::array<char, 8> kMagic = {'R', 'W', 'T', 'R', 'A', 'C', 'E', '\n'};
constexpr uint32_t kVersion = 2;
constexpr int kVolumes = 4;
constexpr int kMostRanks = 1 << 20;
constexpr std::string_view kExtension = ".trace";

/// A rank that is killed outright stays at `None`; its file's lock tells it from one that runs.
enum class Ending : uint32_t { None, Finished, Raised, Terminated };

struct Header {
  struct Volume {
    /// Its place in time, from 1; 0 while it is unused.
    uint64_t number;
    uint64_t used;
  };

  std::array<char, 8> magic;
  uint32_t version;
  int32_t rank;
  /// 0 if unknown.
  int32_t world;
  Ending ending;
  /// Set if the log stopped early, for lack of space.
  uint32_t stopped;
  uint32_t unused;
  uint64_t file_bytes;
  uint64_t volume_bytes;
  /// In nanoseconds since 1970: when the process began, last wrote, and first saw a call fail.
  int64_t born;
  int64_t active;
  int64_t failed;
  std::array<Volume, kVolumes> volumes;
};

enum class RecordKind : uint8_t { Group, Arguments, Frames, Entry, Error };

/// Followed by its text, padded to 8 bytes: lines for frames, and otherwise JSON.
struct Definition {
  RecordKind kind;
  std::array<uint8_t, 3> unused;
  uint32_t length;
};

struct Entry {
  RecordKind kind;
  /// Rewritten in place as the call goes on.
  Status status;
  Direction direction;
  uint8_t async;
  uint32_t group;
  uint32_t arguments;
  uint32_t frames;
  int32_t peer;
  int32_t tag;
  /// Counts this rank's calls with the same group, direction, peer and tag, from 1.
  uint64_t sequence;
  int64_t time;
};

/// What the backend said of the call that was made at `time`.
struct CallError {
  int64_t time;
  std::string message;
};

static_assert(sizeof(Header) == 136 && sizeof(Definition) == 8 && sizeof(Entry) == 40);

constexpr uint64_t padded(uint64_t length) { return (length + 7) / 8 * 8; }

std::string encode(const GroupInfo& group);
std::string encode(const Arguments& arguments);
std::string encode(const CallError& error);
/// These throw on text that `encode` did not write.
GroupInfo decode_group(std::string_view text);
Arguments decode_arguments(std::string_view text);
CallError decode_error(std::string_view text);

}  // namespace rankwise::collective_log
