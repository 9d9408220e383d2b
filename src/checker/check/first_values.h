#pragma once

#include "checker/check/comparison.h"

// Tensors that a program computes before its first step, from data or from random numbers.
namespace rankwise::check {

/// A variance from raw moments, or an inverse, magnifies the rounding of a sum so far.
inline constexpr double kIllConditioned = 2e-3;
/// The mean of data that is already centred is no more than this.
inline constexpr double kAllRounding = 1e-6;

/// Adds the `judgement` of what the ranks may have summed over their data, in another order than
/// the reference did for its `own`.
void add_statistic(RunComparison& runs, Judgement judgement, const TensorView& own);

/// Judges what went into a drawn tensor beside the draw, or lists it if that differs.
void judge_beside_draws(RunComparison& runs, const Subject& subject, const WholeTensor& whole,
                        const ShardedTensor& theirs);

/// Whether data-parallel ranks hold it whole. What they copy into it from a gathered batch is then
/// in the order of the ranks, which need not be the reference's.
bool may_hold_gathered_rows(const RunComparison& runs, const WholeTensor& whole);
std::string rows_in_another_order(const WholeTensor& whole);
/// Whether that may explain the judgement of its first value, which then leaves a doubt.
bool doubts_order(RunComparison& runs, const WholeTensor& whole, const Judgement& judgement);
/// The same for a tensor that is computed from the first batches, where the runs read other ones.
bool doubts_first_batches(RunComparison& runs, const WholeTensor& whole,
                          const Judgement& judgement);

/// The same for one that may come of random numbers by way of Python, NumPy or a file.
bool doubts_plain_draws(RunComparison& runs, const WholeTensor& whole, const Judgement& judgement);

}  // namespace rankwise::check
