#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checker/check/run_log.h"

namespace rankwise::check {

/// Some rows of the tensors of one source.
struct Rows {
  const Entry* source = nullptr;
  Range range;
};

/// Rows of several ranks and microbatches, which the reference takes as one.
using Batch = std::vector<Rows>;

/// Deals `sources` out to `count` batches: whole if they divide, or else by rows. Empty if the rows
/// do not divide either.
std::vector<Batch> deal(const Entries& sources, int64_t count);

/// Tensor `index` of the sources, one below the other, and padded at the end as the program pads
/// it, by `extra_padding` more than it must be. Nothing for one that has no row for each example.
std::optional<TensorView> join(const RunLog& run, const Batch& batch, size_t index,
                               int64_t extra_padding = 0);

/// Lists beside the tensors that have a value for each row, such as a caption, by their paths.
using Columns = std::map<std::string, std::vector<std::string>>;

/// Those that all the sources have.
Columns join_columns(const Batch& batch);

enum class Padding {
  None,
  Unmasked,
  /// An attention mask, or labels that the loss ignores, should keep it out of the gradients.
  Masked
};

Padding padding_of(const RunLog& run, const Batch& batch);

}  // namespace rankwise::check
