#pragma once

#include <map>
#include <string>
#include <string_view>

#include "common/files/mapped_file.h"

namespace rankwise {

/// A zip archive whose members are stored uncompressed, as torch stores them, and so can be
/// used where they lie.
class ZipArchive {
 public:
  static bool recognizes(std::string_view bytes) { return bytes.starts_with("PK\x03\x04"); }

  explicit ZipArchive(Bytes file);

  /// The first member whose name ends so, or an empty name.
  std::string_view find_by_suffix(std::string_view suffix) const;
  bool contains(std::string_view name) const { return members_.contains(name); }
  /// Throws if the member is missing or compressed; `what` says what it was to hold.
  Bytes read(std::string_view name, std::string_view what) const;

 private:
  struct Member {
    uint64_t header_offset = 0;
    uint64_t size = 0;
    bool stored = true;
  };
  Bytes file_;
  std::map<std::string_view, Member> members_;
};

}  // namespace rankwise
