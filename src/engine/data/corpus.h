#pragma once

#include <memory>
#include <optional>
#include <string>

#include "engine/data/sequences.h"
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

/// Deals sequences out as batches, for training and for evaluation.
class Corpus {
 public:
  /// `name` is for messages.
  Corpus(std::shared_ptr<const Sequences> sequences, std::string name,
         const CorpusOptions& options);

  int64_t training_count() const { return training_; }
  int64_t held_out_count() const { return held_out_; }

  /// The `count` sequences that follow the `position` that training has already seen.
  Batch training_batch(int64_t position, int64_t count) const;
  /// Up to `count` held-out sequences, from their number `first` on.
  Batch held_out_batch(int64_t first, int64_t count) const;

 private:
  void read(int64_t index, const Sequence& sequence) const;
  Batch batch_of(const std::vector<int64_t>& sequences) const;

  std::shared_ptr<const Sequences> sequences_;
  std::string name_;
  CorpusOptions options_;
  int64_t training_ = 0;
  int64_t held_out_ = 0;
};

}  // namespace rankwise
