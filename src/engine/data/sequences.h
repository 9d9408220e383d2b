#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <variant>

#include "engine/data/tokens.h"

namespace rankwise {

inline constexpr int64_t kNoLabel = -100;

/// One row of a batch, to be filled.
struct Sequence {
  std::span<int64_t> tokens, labels;
  /// Of each token in its document.
  std::span<int64_t> positions;
};

/// Data, laid out as numbered sequences of one length.
class Sequences {
 public:
  virtual ~Sequences() = default;

  virtual int64_t count() const = 0;
  virtual int64_t token_count() const = 0;
  /// Whether a sequence may hold several documents. If not, `read` leaves its positions alone.
  virtual bool is_packed() const = 0;
  virtual void read(int64_t index, const Sequence& sequence) const = 0;
};

/// A stream that is cut every S tokens: sequence i is tokens [i * S, i * S + S], both included.
class TokenStream : public Sequences {
 public:
  /// Ids in a file, or bytes.
  using Tokens = std::variant<TokenFile, std::string>;

  TokenStream(Tokens tokens, int64_t seq_len) : tokens_(std::move(tokens)), seq_len_(seq_len) {}

  int64_t count() const override;
  int64_t token_count() const override;
  bool is_packed() const override { return false; }
  void read(int64_t index, const Sequence& sequence) const override;

 private:
  void read_ids(int64_t offset, std::span<int64_t> ids) const;

  Tokens tokens_;
  int64_t seq_len_;
};

}  // namespace rankwise
