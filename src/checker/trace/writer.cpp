#include "checker/trace/writer.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstring>

#include "common/base/fail.h"
#include "common/base/text.h"

namespace rankwise::collective_log {
namespace {

constexpr uint64_t kGrowth = 4096;
constexpr size_t kLongestError = 500;

int64_t now() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

int64_t process_birth = (pthread_atfork(nullptr, nullptr, [] { process_birth = now(); }), now());

/// A reader that sees `value` also sees all that was written before it.
template <typename T>
void publish(T& field, T value) {
  std::atomic_ref(field).store(value, std::memory_order_release);
}

/// The first line, without the place in its own source that Gloo puts before it.
std::string gist_of(std::string_view error) {
  if (const size_t end = error.find("] "); error.starts_with('[') && end != error.npos)
    error.remove_prefix(end + 2);
  return std::string(error.substr(0, std::min(error.find('\n'), kLongestError)));
}

int slot_of(uint64_t volume) {
  return volume == 1 ? 0 : 1 + static_cast<int>((volume - 2) % (kVolumes - 1));
}

int create(const std::filesystem::path& folder, int rank) {
  const auto path = folder / fmt::format("rank-{}{}", rank, kExtension);
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  // A new file, because an earlier run may still have the old one mapped.
  unlink(path.c_str());
  const int file = open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (const int cause = file < 0 ? errno : posix_fallocate(file, 0, sizeof(Header))) {
    if (file >= 0) close(file);
    fail("cannot write the trace {}: {}", printable(path.string()), std::strerror(cause));
  }
  // The kernel lifts this lock when the process ends, and forked children do not inherit it.
  struct flock lock = {.l_type = F_WRLCK};
  fcntl(file, F_SETLK, &lock);
  return file;
}

}  // namespace

Writer::Writer(const Options& options)
    : capacity_(sizeof(Header) + kVolumes * padded(options.volume_bytes)) {
  if (options.rank < 0 || options.rank >= (options.world > 0 ? options.world : kMostRanks)) {
    fail("cannot trace rank {} of {}: ranks count from 0", options.rank, options.world);
  }
  if (!options.folder.empty()) file_ = create(options.folder, options.rank);
  void* memory = mmap(nullptr, capacity_, PROT_READ | PROT_WRITE,
                      MAP_SHARED | (file_ < 0 ? MAP_ANONYMOUS : 0), file_, 0);
  if (memory == MAP_FAILED) {
    const int cause = errno;
    if (file_ >= 0) close(file_);
    fail("cannot map a trace into memory: {}. Try a local folder", std::strerror(cause));
  }
  memory_ = static_cast<char*>(memory);
  header() = {.magic = kMagic,
              .version = kVersion,
              .rank = options.rank,
              .world = options.world,
              .file_bytes = sizeof(Header),
              .volume_bytes = padded(options.volume_bytes),
              .born = process_birth,
              .active = now()};
  open_next_volume();
}

Writer::~Writer() {
  munmap(memory_, capacity_);
  if (file_ >= 0) close(file_);
}

Writer::Position Writer::begin(const Call& call) {
  const std::scoped_lock lock(mutex_);
  Position position;
  const uint32_t group = number_of(*call.group);
  if (header().stopped != 0 || try_to_write(call, group, position)) return position;
  if (header().stopped == 0) open_next_volume();
  if (!try_to_write(call, group, position)) header().stopped = 1;
  return position;
}

void Writer::mark(const Position& position, Status status, std::string_view error) {
  const std::scoped_lock lock(mutex_);
  Entry* entry = entry_at(position);
  if (entry == nullptr) return;
  // A wait that timed out may be tried again.
  const bool recovers = entry->status == Status::Failed && status == Status::Done;
  if (entry->status >= Status::Done && !recovers) return;
  if (recovers && entry->time <= header().failed) publish(header().failed, int64_t{0});
  if (status == Status::Refused && entry->sequence > 0) {
    --sequences_[{position.group, entry->direction, entry->peer, entry->tag}];
  }
  if (status == Status::Failed && header().failed == 0) header().failed = now();
  if (!error.empty()) {
    const std::string text = encode(CallError{entry->time, gist_of(error)});
    const Definition head = {.kind = RecordKind::Error,
                             .length = static_cast<uint32_t>(text.size())};
    append(&head, sizeof head, text);
  }
  publish(entry->status, status);
  publish(header().active, now());
}

void Writer::set_source(const Position& position, int local_rank) {
  const std::scoped_lock lock(mutex_);
  Entry* entry = entry_at(position);
  if (entry == nullptr || entry->peer != kAnyRank) return;
  const auto& members = groups_[position.group]->members;
  if (local_rank < 0 || local_rank >= std::ssize(members)) return;
  const int peer = members[local_rank];
  entry->sequence = ++sequences_[{position.group, entry->direction, peer, entry->tag}];
  publish(entry->peer, peer);
}

void Writer::set_ending(Ending ending) {
  publish(header().active, now());
  publish(header().ending, ending);
}

bool Writer::is_orphaned() const {
  struct stat status = {};
  return fstat(file_, &status) == 0 && status.st_nlink == 0;
}

std::string_view Writer::bytes() const { return {memory_, header().file_bytes}; }

Entry* Writer::entry_at(const Position& position) const {
  if (position.volume == 0 ||
      header().volumes[slot_of(position.volume)].number != position.volume) {
    return nullptr;
  }
  return reinterpret_cast<Entry*>(memory_ + position.offset);
}

uint32_t Writer::number_of(const GroupInfo& group) {
  const auto [known, is_new] = group_numbers_.try_emplace(group, groups_.size());
  if (is_new) groups_.push_back(&known->first);
  return known->second;
}

bool Writer::try_to_write(const Call& call, uint32_t group, Position& position) {
  Entry entry = {.kind = RecordKind::Entry,
                 .status = Status::Started,
                 .direction = call.direction,
                 .async = call.async,
                 .peer = call.peer,
                 .tag = call.tag,
                 .time = now()};
  uint64_t& count = sequences_[{group, call.direction, call.peer, call.tag}];
  if (call.peer != kAnyRank) entry.sequence = count + 1;
  if (!define(
          RecordKind::Group, group_ids_, group, [&] { return encode(*call.group); }, entry.group) ||
      !define(
          RecordKind::Arguments, argument_ids_, call.arguments,
          [&] { return encode(call.arguments); }, entry.arguments) ||
      !define(
          RecordKind::Frames, frame_ids_, call.frames, [&] { return call.frames; }, entry.frames) ||
      !append(&entry, sizeof entry, "")) {
    return false;
  }
  count = entry.sequence;
  const int slot = slot_of(volume_);
  const uint64_t end = sizeof(Header) + slot * header().volume_bytes + header().volumes[slot].used;
  position = {volume_, end - sizeof entry, group};
  publish(header().active, entry.time);
  return true;
}

template <typename Key, typename Encode>
bool Writer::define(RecordKind kind, std::map<Key, uint32_t>& known, const Key& key, Encode encode,
                    uint32_t& id) {
  auto found = known.find(key);
  if (found == known.end()) {
    const std::string text = encode();
    const Definition head = {.kind = kind, .length = static_cast<uint32_t>(text.size())};
    if (!append(&head, sizeof head, text)) return false;
    found = known.emplace(key, known.size()).first;
  }
  id = found->second;
  return true;
}

bool Writer::append(const void* head, uint64_t head_bytes, std::string_view text) {
  const int slot = slot_of(volume_);
  uint64_t& used = header().volumes[slot].used;
  const uint64_t bytes = head_bytes + padded(text.size());
  const uint64_t offset = sizeof(Header) + slot * header().volume_bytes + used;
  if (used + bytes > header().volume_bytes || !reserve(offset + bytes)) return false;
  std::memcpy(memory_ + offset, head, head_bytes);
  text.copy(memory_ + offset + head_bytes, text.size());
  publish(used, used + bytes);
  return true;
}

// Touching a page that the disk has no room for would kill the process, so room is claimed first.
bool Writer::reserve(uint64_t file_bytes) {
  const uint64_t present = header().file_bytes;
  if (file_bytes <= present) return true;
  const uint64_t wanted = std::min(capacity_, (file_bytes + kGrowth - 1) / kGrowth * kGrowth);
  int error = file_ < 0 ? 0 : EINTR;
  while (error == EINTR) error = posix_fallocate(file_, present, wanted - present);
  if (error != 0) {
    header().stopped = 1;
    return false;
  }
  publish(header().file_bytes, wanted);
  return true;
}

void Writer::open_next_volume() {
  auto& volume = header().volumes[slot_of(++volume_)];
  publish(volume.used, uint64_t{0});
  publish(volume.number, volume_);
  group_ids_.clear();
  argument_ids_.clear();
  frame_ids_.clear();
}

}  // namespace rankwise::collective_log
