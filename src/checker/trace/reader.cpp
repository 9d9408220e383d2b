#include "checker/trace/reader.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include <map>
#include <unordered_map>

#include "checker/trace/flight_recorder.h"
#include "common/base/fail.h"
#include "common/base/text.h"

namespace rankwise::collective_log {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kLargestFile = 1 << 28;

template <typename T>
T take(std::string_view& bytes) {
  if (bytes.size() < sizeof(T)) fail("it ends inside a record");
  T value;
  bytes.copy(reinterpret_cast<char*>(&value), sizeof(T));
  bytes.remove_prefix(sizeof(T));
  return value;
}

std::optional<Header> header_of(std::string_view bytes, const std::string& name) {
  if (!bytes.starts_with(std::string_view(kMagic.data(), kMagic.size()))) return std::nullopt;
  if (bytes.size() < sizeof(Header)) return std::nullopt;
  const auto header = take<Header>(bytes);
  if (header.version > kVersion) {
    fail("{} is a trace of version {}, and this Rankwise reads up to version {}: upgrade it", name,
         header.version, kVersion);
  }
  if (header.version == 0 || header.rank < 0 || header.rank >= kMostRanks || header.world < 0 ||
      header.world > kMostRanks || header.volume_bytes > kLargestFile ||
      header.ending > Ending::Terminated) {
    return std::nullopt;
  }
  return header;
}

RankState state_of(Ending ending, bool is_alive) {
  switch (ending) {
    case Ending::Finished:
      return RankState::Finished;
    case Ending::Raised:
      return RankState::Raised;
    case Ending::Terminated:
      return RankState::Terminated;
    default:
      return is_alive ? RankState::Running : RankState::Died;
  }
}

class Collector {
 public:
  void note(std::string sentence) { logs_.notes.push_back(std::move(sentence)); }

  void add(const Header& header, std::string_view bytes, bool is_alive) {
    grow_to(std::max(header.rank + 1, header.world));
    RankLog log{.state = state_of(header.ending, is_alive),
                .failed = header.failed,
                .active = header.active};
    log.entries.reserve(bytes.size() / sizeof(Entry));
    const bool is_whole = read_volumes(header, bytes, log) && header.stopped == 0;
    if (!is_whole) {
      log.state = RankState::Unknown;
      troubles_[header.stopped != 0                ? "stopped early for lack of space"
                : bytes.size() < header.file_bytes ? "cut off"
                                                   : "damaged"]
          .push_back(header.rank);
    } else if (bytes.size() < header.file_bytes) {
      troubles_["cut off, but only in unused space"].push_back(header.rank);
    }
    if (log.whole_since != 0) {
      troubles_["full, so only the first and last calls are left"].push_back(header.rank);
    }
    logs_.ranks[header.rank] = std::move(log);
    present_[header.rank] = true;
  }

  Logs finish() && {
    for (int rank = 0; rank < std::ssize(present_); ++rank) {
      if (!present_[rank]) troubles_["missing"].push_back(rank);
    }
    for (const auto& [trouble, ranks] : troubles_) {
      const bool one = ranks.size() == 1;
      note(fmt::format("The log{} of {} {} {}.", one ? "" : "s", describe_ranks(ranks),
                       one ? "is" : "are", trouble));
    }
    return std::move(logs_);
  }

 private:
  void grow_to(int ranks) {
    if (ranks <= std::ssize(present_)) return;
    present_.resize(ranks);
    logs_.ranks.resize(ranks);
  }

  /// Returns false if it had to stop before the end.
  bool read_volumes(const Header& header, std::string_view bytes, RankLog& log) {
    std::map<uint64_t, int> slots;
    for (int slot = 0; slot < kVolumes; ++slot) slots[header.volumes[slot].number] = slot;
    slots.erase(0);
    for (const auto& [number, slot] : slots) {
      const size_t before = log.entries.size();
      const uint64_t start = sizeof(Header) + slot * header.volume_bytes;
      const uint64_t used = header.volumes[slot].used;
      const auto volume = bytes.substr(std::min<uint64_t>(start, bytes.size()), used);
      try {
        read_volume(volume, header.rank, log);
      } catch (const std::exception&) {
        return false;
      }
      if (number > 1 && !slots.contains(number - 1) && before < log.entries.size())
        log.whole_since = log.entries[before].time;
      if (volume.size() < used) return false;
    }
    return true;
  }

  void read_volume(std::string_view volume, int rank, RankLog& log) {
    std::array<std::vector<uint32_t>, 3> ids;
    auto& [groups, arguments, frames] = ids;
    while (!volume.empty()) {
      if (static_cast<RecordKind>(volume[0]) != RecordKind::Entry) {
        const auto head = take<Definition>(volume);
        if (padded(head.length) > volume.size()) fail("it ends inside a record");
        const std::string_view text = volume.substr(0, head.length);
        volume.remove_prefix(padded(head.length));
        if (head.kind == RecordKind::Error) {
          auto [time, message] = decode_error(text);
          log.errors[time] = std::move(message);
          continue;
        }
        auto& list = ids.at(static_cast<size_t>(head.kind));
        list.push_back(intern(head.kind, text));
        if (head.kind == RecordKind::Group &&
            std::ranges::count(logs_.groups[list.back()].members, rank) == 0) {
          fail("the rank is not in its own group");
        }
        continue;
      }
      auto entry = take<Entry>(volume);
      entry.group = groups.at(entry.group);
      entry.arguments = arguments.at(entry.arguments);
      entry.frames = frames.at(entry.frames);
      const int least_peer = entry.direction == Direction::Receive ? kAnyRank : 0;
      if (entry.status > Status::Refused || entry.direction > Direction::Receive ||
          entry.peer < least_peer || entry.peer >= std::ssize(present_) || entry.time < 0) {
        fail("a call is impossible");
      }
      log.entries.push_back(entry);
    }
  }

  uint32_t intern(RecordKind kind, std::string_view text) {
    auto& known = known_[static_cast<size_t>(kind)];
    std::string key(text);
    if (const auto found = known.find(key); found != known.end()) return found->second;
    if (kind == RecordKind::Group) {
      grow_to(std::ranges::max(logs_.groups.emplace_back(decode_group(text)).members) + 1);
    } else if (kind == RecordKind::Arguments) {
      logs_.arguments.push_back(decode_arguments(text));
    } else {
      logs_.frames.push_back(key);
    }
    return known.emplace(std::move(key), known.size()).first->second;
  }

  Logs logs_;
  std::vector<bool> present_;
  std::array<std::unordered_map<std::string, uint32_t>, 3> known_;
  std::map<std::string, std::vector<int>> troubles_;
};

struct Snapshot {
  std::string bytes;
  bool is_alive = false;
};

/// A copy of up to `most` bytes, so that the rank may go on writing. Empty if it cannot be read.
Snapshot snapshot_of(const fs::path& path, uint64_t most) {
  Snapshot snapshot;
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct flock lock = {.l_type = F_RDLCK};
  snapshot.is_alive = fcntl(file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
  const auto read_up_to = [&](uint64_t bytes) {
    const size_t had = snapshot.bytes.size();
    snapshot.bytes.resize(std::max<size_t>(had, std::min(bytes, most)));
    const ssize_t got = read(file, snapshot.bytes.data() + had, snapshot.bytes.size() - had);
    snapshot.bytes.resize(had + std::max<ssize_t>(got, 0));
  };
  // The header first: all that it promises has been written by then.
  read_up_to(sizeof(Header));
  if (struct stat status = {}; fstat(file, &status) == 0) read_up_to(status.st_size);
  if (file >= 0) close(file);
  return snapshot;
}

std::string name_of(const fs::path& path) { return printable(path.filename().string()); }

std::map<fs::path, Header> headers_in(const fs::path& folder, Collector& collector) {
  std::error_code error;
  fs::directory_iterator files(folder, error);
  if (error) {
    fail("cannot read the trace folder {}: {}", printable(folder.string()), error.message());
  }
  std::map<fs::path, Header> headers;
  for (const auto& file : files) {
    const auto& path = file.path();
    if (path.extension() != kExtension || name_of(path).starts_with('.')) continue;
    if (const auto header = header_of(snapshot_of(path, sizeof(Header)).bytes, name_of(path))) {
      headers[path] = *header;
    } else {
      collector.note(
          fmt::format("{} is cut off before its first call, or is not a trace.", name_of(path)));
    }
  }
  return headers;
}

}  // namespace

Logs read_folder(const fs::path& folder) {
  Collector collector;
  const auto headers = headers_in(folder, collector);
  if (headers.empty()) {
    if (auto dumps = read_flight_recorder(folder)) return std::move(*dumps);
    fail(
        "{} holds no readable trace (rank-N{}) and no flight-recorder dump whose name ends in its "
        "rank: make a trace with `python -m rankwise.run --trace` or `rankwise train --trace`",
        printable(folder.string()), kExtension);
  }
  const Header newest = std::ranges::max_element(headers, {}, [](const auto& file) {
                          return file.second.born;
                        })->second;
  std::vector<int> stale;
  std::map<int, fs::path> paths;
  for (const auto& [path, listed] : headers) {
    const Snapshot snapshot = snapshot_of(path, kLargestFile);
    const auto header = header_of(snapshot.bytes, name_of(path));
    if (!header) continue;
    // A rank that made calls was last active after all the others began.
    const bool ended_before =
        !snapshot.is_alive && header->volumes[0].used > 0 && header->active < newest.born;
    if (ended_before ||
        (header->world != newest.world && header->world * int64_t{newest.world} != 0)) {
      stale.push_back(header->rank);
    } else if (const auto [other, is_first] = paths.emplace(header->rank, path); !is_first) {
      fail("{} and {} are both logs of rank {}: remove one", name_of(other->second), name_of(path),
           header->rank);
    } else {
      collector.add(*header, snapshot.bytes, snapshot.is_alive);
    }
  }
  if (!stale.empty()) {
    collector.note(
        fmt::format("Left out as being from an earlier run: {}.", describe_ranks(stale)));
  }
  return std::move(collector).finish();
}

int64_t last_activity(const fs::path& folder) {
  if (!fs::exists(folder)) return 0;
  Collector unused;
  int64_t last = 0;
  for (const auto& [path, header] : headers_in(folder, unused))
    last = std::max(last, header.active);
  return last;
}

Logs read_memory(const std::vector<std::string_view>& logs) {
  Collector collector;
  for (const auto bytes : logs) collector.add(header_of(bytes, "a log").value(), bytes, false);
  return std::move(collector).finish();
}

}  // namespace rankwise::collective_log
