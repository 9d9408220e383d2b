#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <variant>

#include "engine/data/tokens.h"
#include "rankwise/model.h"

namespace rankwise {

struct CorpusOptions {
  int64_t vocabulary = 0;
  int64_t seq_len = 0;
  /// The share of the sequences, at the end, that training never sees.
  double holdout = 0;
  /// If set, each epoch takes the sequences in a new order.
  std::optional<uint64_t> shuffle_seed;
  std::optional<int64_t> ignore_token;
};

/// A stream of tokens, cut into sequences: sequence i is tokens [i * S, i * S + S], both included.
class Corpus {
 public:
  /// Ids in a file, or bytes.
  using Tokens = std::variant<TokenFile, std::string>;

  /// `name` is for messages.
  Corpus(Tokens tokens, std::string name, const CorpusOptions& options);

  int64_t token_count() const;
  int64_t held_out_count() const { return held_out_; }

  /// The `count` sequences that follow the `position` that training has already seen.
  Batch training_batch(int64_t position, int64_t count) const;
  /// Up to `count` held-out sequences, from their number `first` on.
  Batch held_out_batch(int64_t first, int64_t count) const;

 private:
  void read(int64_t offset, std::span<int64_t> ids) const;
  Batch batch_of(const std::vector<int64_t>& sequences) const;

  Tokens tokens_;
  std::string name_;
  CorpusOptions options_;
  int64_t training_ = 0;
  int64_t held_out_ = 0;
};

}  // namespace rankwise
