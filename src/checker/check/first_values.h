#pragma once

#include "checker/check/comparison.h"

// Tensors that a program computes before its first step, from data or from random numbers.
namespace rankwise::check {

/// Adds the `judgement` of what the ranks may have summed over their data, in another order than
/// the reference did for its `own`.
void add_statistic(RunComparison& runs, Judgement judgement, const TensorView& own);

/// Judges what went into a drawn tensor beside the draw, or lists it if that differs.
void judge_beside_draws(RunComparison& runs, const Subject& subject, const WholeTensor& whole,
                        const ShardedTensor& theirs);

}  // namespace rankwise::check
