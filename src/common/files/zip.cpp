#include "common/files/zip.h"

#include <algorithm>
#include <utility>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/limits.h"

// Offsets within records are those of PKWARE's zip specification.
namespace rankwise {
namespace {

constexpr std::string_view kDirectory = "the archive's directory";
/// A 32-bit field with this value is continued in a zip64 field.
constexpr uint64_t kOverflowed = 0xffffffff;

Bytes find_directory(const Bytes& file) {
  constexpr int64_t kEndSize = 22;
  constexpr size_t kLocatorSize = 20;
  const size_t tail = std::max<int64_t>(0, file.size() - kEndSize - 0xffff);
  const size_t found = file.data.substr(tail).rfind("PK\x05\x06");
  if (found == std::string_view::npos) {
    fail("{} is truncated: its zip archive has no end. Copy or download it again", file.name);
  }
  const size_t end = tail + found;
  if (end >= kLocatorSize && file.data.substr(end - kLocatorSize).starts_with("PK\x06\x07")) {
    const auto offset = file.number<uint64_t>(end - kLocatorSize + 8, kDirectory);
    const Bytes end64 = file.slice(offset, 56, kDirectory);
    return file.slice(end64.number<uint64_t>(48, kDirectory),
                      end64.number<uint64_t>(40, kDirectory), kDirectory);
  }
  return file.slice(file.number<uint32_t>(end + 16, kDirectory),
                    file.number<uint32_t>(end + 12, kDirectory), kDirectory);
}

/// Replaces, in order, those of `numbers` that overflowed by their values in the extra fields.
void widen_from_extra(const Bytes& extra, std::initializer_list<uint64_t*> numbers) {
  for (int64_t at = 0; at + 4 <= extra.size();) {
    const Bytes field = extra.slice(at + 4, extra.number<uint16_t>(at + 2, kDirectory), kDirectory);
    if (extra.number<uint16_t>(at, kDirectory) == 1) {
      uint64_t used = 0;
      for (uint64_t* number : numbers) {
        if (*number == kOverflowed) *number = field.number<uint64_t>(8 * used++, kDirectory);
      }
      return;
    }
    at += 4 + field.size();
  }
}

}  // namespace

ZipArchive::ZipArchive(Bytes file) : file_(std::move(file)) {
  constexpr int64_t kRecordSize = 46;
  const Bytes directory = find_directory(file_);
  for (int64_t at = 0; at < directory.size();) {
    const Bytes record = directory.slice(at, kRecordSize, kDirectory);
    if (!record.data.starts_with("PK\x01\x02")) {
      fail("{} is damaged: {} has a broken record", file_.name, kDirectory);
    }
    const auto u16 = [&](int offset) { return record.number<uint16_t>(offset, kDirectory); };
    const auto u32 = [&](int offset) { return record.number<uint32_t>(offset, kDirectory); };
    const Bytes name = directory.slice(at + kRecordSize, u16(28), kDirectory);
    const Bytes extra = directory.slice(at + kRecordSize + name.size(), u16(30), kDirectory);
    const bool encrypted = (u16(8) & 1) != 0;
    Member member{.header_offset = u32(42), .size = u32(24), .stored = u16(10) == 0 && !encrypted};
    uint64_t packed_size = u32(20);
    widen_from_extra(extra, {&member.size, &packed_size, &member.header_offset});
    members_[name.data] = member;
    require_entry_count(members_.size(), file_.name);
    at += kRecordSize + name.size() + extra.size() + u16(32);
  }
}

std::string_view ZipArchive::find_by_suffix(std::string_view suffix) const {
  for (const auto& [name, member] : members_) {
    if (name.ends_with(suffix)) return name;
  }
  return {};
}

Bytes ZipArchive::read(std::string_view name, std::string_view what) const {
  constexpr int64_t kHeaderSize = 30;
  const auto found = members_.find(name);
  if (found == members_.end()) {
    fail("{} is damaged: it lacks the record {}, which holds {}", file_.name, printable(name),
         what);
  }
  const Member& member = found->second;
  if (!member.stored) {
    fail("{} was compressed after torch wrote it: load it with torch.load and save it again",
         file_.name);
  }
  const Bytes header = file_.slice(member.header_offset, kHeaderSize, what);
  if (!recognizes(header.data)) {
    fail("{} is damaged: the record of {} is not where the directory says", file_.name, what);
  }
  const int64_t names = header.number<uint16_t>(26, what) + header.number<uint16_t>(28, what);
  return file_.slice(member.header_offset + kHeaderSize + names, member.size, what);
}

}  // namespace rankwise
