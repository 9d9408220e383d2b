#pragma once

#include <optional>
#include <vector>

#include "checker/check/comparison.h"

namespace rankwise::check {

/// A gradient that the reference has in one step.
struct Gradient {
  const WholeTensor* whole;
  /// Before clipping, if it is known how both runs clip.
  Role role;
  const Entry* own;
  /// Of a reference that shards it flat, the spans on all its ranks. Otherwise `own` alone.
  Entries spans;
  Noise noise;
  /// How far it leaps when the weights move by some ulps, if that was tried.
  double jump = 0;
  /// How far it moves when the ranks' rows are joined in reverse order, if that was tried.
  double shift = 0;
  /// What it is allowed beyond its noise, relative, where the runs clip in different ways.
  double slack = 0;
};

/// In the order of backward.
std::vector<Gradient> gradients_of(RunComparison& runs, int step);

ShardedTensor candidate_values(const RunComparison& runs, const Gradient& gradient);
double allowance_of(const Gradient& gradient);

Judgement judge_gradient(const RunComparison& runs, const Gradient& gradient);
/// Whether `rank` has all of it, and within its allowance.
bool is_right_on(const RunComparison& runs, const Gradient& gradient, int rank);
/// The findings for gradients that only the candidate has.
std::vector<Judgement> find_extra_gradients(const RunComparison& runs, int step);
/// The factor by which each rank clipped, against the reference's.
std::optional<Judgement> judge_clipping(const RunComparison& runs,
                                        const std::vector<Gradient>& gradients);

}  // namespace rankwise::check
