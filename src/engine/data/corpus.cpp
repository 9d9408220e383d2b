#include "engine/data/corpus.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/base/fail.h"
#include "common/base/random.h"
#include "common/base/text.h"

namespace rankwise {
namespace {

/// This many ids are checked at once, which shows a wrong tokenizer; the rest as they are read.
constexpr int64_t kCheckedAhead = 1 << 22;

}  // namespace

Corpus::Corpus(std::shared_ptr<const Sequences> sequences, std::string name,
               const CorpusOptions& options)
    : sequences_(std::move(sequences)), name_(std::move(name)), options_(options) {
  if (!(options.holdout >= 0 && options.holdout < 1)) {
    fail("holdout is {}. Give a share from 0 up to, and without, 1.", options.holdout);
  }
  const int64_t count = sequences_->count();
  held_out_ = static_cast<int64_t>(std::ceil(options.holdout * static_cast<double>(count)));
  training_ = count - held_out_;
  if (training_ < 1) {
    fail(
        "{} has {}, which leaves no sequence of seq-len {} + 1 to train on. Give more data or a "
        "shorter --seq-len.",
        printable(name_), counted(sequences_->token_count(), "token"), options.seq_len);
  }
  std::vector<int64_t> tokens(options.seq_len), labels(options.seq_len), positions(options.seq_len);
  for (int64_t index = 0; index < count && index * options.seq_len < kCheckedAhead; ++index) {
    read(index, {tokens, labels, positions});
  }
}

void Corpus::read(int64_t index, const Sequence& sequence) const {
  sequences_->read(index, sequence);
  const auto check = [&](int64_t id, int64_t position) {
    if (id >= 0 && id < options_.vocabulary) return;
    fail(
        "{} has the id {} at position {}, and the model's vocabulary has only the ids 0 to {}. Use "
        "tokens from the model's own tokenizer.",
        printable(name_), id, index * options_.seq_len + position, options_.vocabulary - 1);
  };
  const bool may_lack_labels = sequences_->is_packed();
  for (int64_t at = 0; at < options_.seq_len; ++at) {
    check(sequence.tokens[at], at);
    if (!may_lack_labels || sequence.labels[at] != kNoLabel) check(sequence.labels[at], at + 1);
    if (sequence.labels[at] == options_.ignore_token) sequence.labels[at] = kNoLabel;
  }
}

Batch Corpus::batch_of(const std::vector<int64_t>& sequences) const {
  const int64_t length = options_.seq_len;
  const auto fields = at::empty({3, std::ssize(sequences), length}, at::kLong).unbind();
  for (int64_t row = 0; row < std::ssize(sequences); ++row) {
    const auto row_of = [&](const at::Tensor& field) {
      return std::span(field.data_ptr<int64_t>() + row * length, length);
    };
    read(sequences[row], {row_of(fields[0]), row_of(fields[1]), row_of(fields[2])});
  }
  Batch batch{.tensors = {{"tokens", fields[0]}, {"labels", fields[1]}},
              .rows_per_example = length,
              .loss_terms = (fields[1] >= 0).sum().item<double>()};
  if (sequences_->is_packed()) batch.tensors["positions"] = fields[2];
  return batch;
}

Batch Corpus::training_batch(int64_t position, int64_t count) const {
  std::vector<int64_t> sequences;
  for (int64_t seen = position; seen < position + count; ++seen) {
    const int64_t place = seen % training_;
    const auto& seed = options_.shuffle_seed;
    sequences.push_back(
        seed ? RandomKey(*seed).with("shuffle").with(seen / training_).permuted(place, training_)
             : place);
  }
  return batch_of(sequences);
}

Batch Corpus::held_out_batch(int64_t first, int64_t count) const {
  std::vector<int64_t> sequences(std::min(count, held_out_ - first));
  std::iota(sequences.begin(), sequences.end(), training_ + first);
  return batch_of(sequences);
}

}  // namespace rankwise
