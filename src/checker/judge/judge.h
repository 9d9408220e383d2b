#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checker/judge/diagnose.h"
#include "common/sharding/sharded_tensor.h"
#include "rankwise/report.h"

namespace rankwise {

/// Which tensor is being judged.
struct Subject {
  int step = 0;
  Kind kind = Kind::Tensor;
  std::string name;
};

/// What a tensor must meet.
struct Rule {
  /// The L2 distance from the reference, absolute.
  double allowed = 0;
  /// The tensor is negligible, so it says nothing about the sensitivity.
  bool below_noise = false;
  /// If not, each replica need only be as near to the reference as any tensor.
  bool identical_replicas = true;
  /// The value before the optimizer's step, for an update.
  std::optional<TensorView> before;
  /// Whether no rank's part may stay at `before` where the reference's leaves it. In 16 bits a
  /// whole update lies within the rounding, but it still tips some elements.
  bool must_move = false;
  std::vector<Degree> degrees;
};

/// For a step that ranks took on gradients which differ by rounding from the one that the reference
/// took it on, and that `moved` it that far. `before` is what the ranks had then.
void allow_for_inexact_gradient(Rule& rule, const ShardedTensor& before, double moved,
                                bool is_all_rounding);

struct Judgement {
  Measurement measurement;
  /// Set exactly when the tensor did not pass.
  std::optional<Finding> finding;
  std::optional<ErrorMap> error_map;
  bool below_noise = false;
  bool reference_is_finite = true;
  bool replicas_differ = false;

  bool passed() const { return !finding; }
};

/// Copies nothing of a tensor that passes, apart from summing partial terms a block at a time.
Judgement judge(const Subject& subject, const ShardedTensor& candidate, const TensorView& reference,
                const Rule& rule);

/// A failure for which there are no values to compare.
Judgement failure(const Subject& subject, Cause cause, std::string detail,
                  std::vector<int> ranks = {});

std::vector<int> holders_of(const ShardedTensor& tensor);

/// Whether the replicas of every gradient differ, and not as its terms do. Ranks leave them so if
/// they reduce to one rank, and take its weights after the step.
bool are_all_apart(std::span<const Judgement> judgements);

/// The doubt about an untrained model that moves in the reference alone.
std::string average_not_found(std::string_view model);

/// The doubt about a step whose weights differ, but may have been replaced after it.
std::string replaced_at_exit(int rank, int step);

/// "rank 3", "ranks 0 and 1", "ranks 0-7, 9 and 11"
std::string list_ranks(const std::vector<int>& ranks);

}  // namespace rankwise
