#pragma once

#include <filesystem>
#include <vector>

#include "engine/data/sequences.h"

namespace rankwise {

/// Whether `path` is JSONL, a JSON array of objects or Parquet, by its extension or its first
/// bytes. Throws for structured data of another kind, which must not pass for text.
bool holds_documents(const std::filesystem::path& path);

/// Documents, packed into sequences in their order. One that does not fit starts the next
/// sequence, and one that is longer than a sequence is cut into pieces that do not see each other.
class Documents : public Sequences {
 public:
  /// For each document `ids` has its length, and then its ids: as ~id if they are only context.
  Documents(TokenFile ids, int64_t seq_len);

  int64_t count() const override { return std::ssize(first_pieces_) - 1; }
  int64_t token_count() const override { return ids_.size() - documents_; }
  bool is_packed() const override { return true; }
  void read(int64_t index, const Sequence& sequence) const override;

  /// Says how many documents were cut, if any were.
  std::optional<std::string> note() const;

 private:
  /// `length` inputs from `offset` on. Their labels reach one id further.
  struct Piece {
    int64_t offset, length;
  };

  std::vector<int64_t> ids_of(const Piece& piece) const;

  TokenFile ids_;
  std::vector<Piece> pieces_;
  /// Of each sequence, and then the count of all.
  std::vector<size_t> first_pieces_;
  int64_t documents_ = 0;
  int64_t cut_ = 0;
  int64_t longest_ = 0;
};

}  // namespace rankwise
