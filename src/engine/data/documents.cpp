#include "engine/data/documents.h"

#include <algorithm>
#include <set>

#include "common/base/fail.h"
#include "common/base/text.h"

namespace rankwise {
namespace {

/// As an object with a key, perhaps in a list. The zeros of UTF-16 and the marks count as blanks.
bool starts_as_json(std::string_view text) {
  using namespace std::string_view_literals;
  std::string start(text.substr(0, 1024));
  std::erase_if(start, [](char c) {
    return " \t\r\n\0\xef\xbb\xbf\xfe\xff"sv.find(c) != std::string_view::npos;
  });
  return start.starts_with("{\"") || start.starts_with("[{\"");
}

}  // namespace

bool holds_documents(const std::filesystem::path& path) {
  static const std::set<std::string> read = {".jsonl", ".ndjson", ".json", ".parquet"};
  static const std::set<std::string> unread = {".csv", ".tsv", ".arrow", ".gz",
                                               ".zst", ".xz",  ".bz2"};
  const std::string extension = lower_case(path.extension().string());
  if (read.contains(extension)) return true;
  if (unread.contains(extension)) {
    fail("{} is a {} file, which is neither text nor tokens. Give JSONL or Parquet, uncompressed.",
         printable(path.string()), extension);
  }
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  const Bytes file = map_file(path);
  return (file.data.starts_with("PAR1") && file.data.ends_with("PAR1")) ||
         starts_as_json(file.data);
}

Documents::Documents(TokenFile ids, int64_t seq_len) : ids_(std::move(ids)) {
  int64_t room = 0;
  for (int64_t at = 0, length = 0; at < ids_.size(); at += length, ++documents_) {
    ids_.read(at++, {&length, 1});
    if (length < 0 || length > ids_.size() - at) {
      fail("the cache of tokenized documents is damaged. Delete ~/.cache/rankwise.");
    }
    const int64_t inputs = length - 1;
    longest_ = std::max(longest_, inputs);
    cut_ += inputs > seq_len;
    for (int64_t done = 0; done < inputs; done += seq_len) {
      const Piece piece{at + done, std::min(seq_len, inputs - done)};
      if (inputs > seq_len) {
        const auto all = ids_of(piece);
        if (*std::max_element(all.begin() + 1, all.end()) < 0) continue;  // nothing to learn
      }
      if (piece.length > room) {
        first_pieces_.push_back(pieces_.size());
        room = seq_len;
      }
      pieces_.push_back(piece);
      room -= piece.length;
    }
  }
  first_pieces_.push_back(pieces_.size());
}

std::vector<int64_t> Documents::ids_of(const Piece& piece) const {
  std::vector<int64_t> ids(piece.length + 1);
  ids_.read(piece.offset, ids);
  return ids;
}

void Documents::read(int64_t index, const Sequence& sequence) const {
  // Each token of the padding is a document without a label.
  std::ranges::fill(sequence.tokens, 0);
  std::ranges::fill(sequence.labels, kNoLabel);
  std::ranges::fill(sequence.positions, 0);
  size_t at = 0;
  for (size_t piece = first_pieces_[index]; piece < first_pieces_[index + 1]; ++piece) {
    const auto ids = ids_of(pieces_[piece]);
    for (int64_t position = 0; position < pieces_[piece].length; ++position, ++at) {
      sequence.tokens[at] = ids[position] < 0 ? ~ids[position] : ids[position];
      sequence.labels[at] = ids[position + 1] < 0 ? kNoLabel : ids[position + 1];
      sequence.positions[at] = position;
    }
  }
}

std::optional<std::string> Documents::note() const {
  if (cut_ == 0) return std::nullopt;
  return fmt::format(
      "note: cut {} of {} into pieces that do not see each other. --seq-len {} would hold the "
      "longest",
      with_commas(cut_), counted(documents_, "document"), longest_);
}

}  // namespace rankwise
