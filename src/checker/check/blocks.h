#pragma once

#include <optional>

#include "checker/check/batch.h"
#include "checker/check/doubt.h"

// A collator may stack its rows in blocks: the chosen answers and then the rejected ones, or one
// view and then another. That shows in how the program cuts what it computes from them.
namespace rankwise::check {

/// How many blocks of equal length the rows of one of the probe's sources lie in. Unless it is 0,
/// `chosen` is taken for any that the program cuts or folds.
int64_t blocks_in(const RunLog& probe, const Entry& source, int64_t chosen);

/// How many there would be, if the program's views of its rows have the blocks first, or if the
/// pieces that it feeds to its model are more than microbatches. Or 1.
int64_t possible_blocks(const RunLog& probe);

/// The same share of each source's rows, block by block. Unchanged if they do not divide.
Batch in_blocks(const Batch& batch, int64_t blocks);

/// For a following reference that cuts more rows where the probe cut its own.
std::optional<Doubt> doubt_fixed_cuts(const RunLog& probe, const RunLog& reference, int step);

}  // namespace rankwise::check
