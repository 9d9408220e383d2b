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

Corpus::Corpus(Tokens tokens, std::string name, const CorpusOptions& options)
    : tokens_(std::move(tokens)), name_(std::move(name)), options_(options) {
  if (!(options.holdout >= 0 && options.holdout < 1)) {
    fail("holdout is {}. Give a share from 0 up to, and without, 1.", options.holdout);
  }
  const int64_t sequences = std::max<int64_t>(token_count() - 1, 0) / options.seq_len;
  held_out_ = static_cast<int64_t>(std::ceil(options.holdout * static_cast<double>(sequences)));
  training_ = sequences - held_out_;
  if (training_ < 1) {
    fail(
        "{} has {}, which leaves no sequence of seq-len {} + 1 to train on. Give more data or a "
        "shorter --seq-len.",
        printable(name_), counted(token_count(), "token"), options.seq_len);
  }
  std::vector<int64_t> ids(std::min<int64_t>(token_count(), 1 << 16));
  for (int64_t at = 0; at < std::min(token_count(), kCheckedAhead); at += std::ssize(ids)) {
    read(at, std::span(ids).first(std::min(std::ssize(ids), token_count() - at)));
  }
}

int64_t Corpus::token_count() const {
  return std::visit([](const auto& tokens) { return static_cast<int64_t>(tokens.size()); },
                    tokens_);
}

void Corpus::read(int64_t offset, std::span<int64_t> ids) const {
  if (const auto* file = std::get_if<TokenFile>(&tokens_)) {
    file->read(offset, ids);
  } else {
    const auto bytes = std::string_view(std::get<std::string>(tokens_)).substr(offset, ids.size());
    std::ranges::transform(bytes, ids.begin(), [](unsigned char byte) { return byte; });
  }
  const auto bad =
      std::ranges::find_if(ids, [&](int64_t id) { return id < 0 || id >= options_.vocabulary; });
  if (bad == ids.end()) return;
  fail(
      "{} has the id {} at position {}, and the model's vocabulary has only the ids 0 to {}. Use "
      "tokens from the model's own tokenizer.",
      printable(name_), *bad, offset + (bad - ids.begin()), options_.vocabulary - 1);
}

Batch Corpus::batch_of(const std::vector<int64_t>& sequences) const {
  const int64_t length = options_.seq_len;
  const auto ids = at::empty({std::ssize(sequences), length + 1}, at::kLong);
  auto* row = ids.data_ptr<int64_t>();
  for (const int64_t sequence : sequences) {
    read(sequence * length, {row, static_cast<size_t>(length + 1)});
    row += length + 1;
  }
  auto labels = ids.narrow(1, 1, length).contiguous();
  if (options_.ignore_token) labels = labels.masked_fill(labels == *options_.ignore_token, -100);
  return {.tensors = {{"tokens", ids.narrow(1, 0, length).contiguous()}, {"labels", labels}},
          .rows_per_example = length,
          .loss_terms = (labels >= 0).sum().item<double>()};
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
