#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checker/diff/recording/pairing.h"

// State that one step carries to the next, and that no known optimizer's formula gives.
namespace rankwise::recording {

/// Honest ratios of an updated weight's error to its noise reach 64, and so do its average's.
inline constexpr double kRoughMultiple = 256;
/// Of a tensor's noise, for a difference that lies along it, or is worth listing.
inline constexpr double kClearMultiple = 8;

/// One such tensor around one step. It has no values before the step that made it.
struct Carried {
  Subject subject;
  /// The reference's, after the step.
  const Entry& entry;
  std::optional<TensorView> reference_before;
  /// The candidate's.
  std::optional<TensorView> before;
  ShardedTensor after;
  /// The weights that it may be an average of.
  std::vector<const Weight*> sources;
  /// The share of its change by which the gradient that it is made of may be off.
  double gradient_allowance = 0;
  bool must_move = false;
};

struct CarriedOutcome {
  Judgement judgement;
  bool is_replayed = false;
  /// In L2.
  double allowed = 0;
  /// It failed, but with no cause, and by no more than the runs' drift may explain.
  bool may_be_drift = false;
};

inline constexpr const char* kDrifted = "it differs, but so may free runs that have drifted apart";

/// By replay if it is a moving average, and otherwise roughly against the reference's.
CarriedOutcome judge_carried(const Pairing& pairing, const Carried& state);

/// Lists `name` as unchecked if it has passed under an allowance that is a good part of its change
/// from `before` to `after` in the reference, unless it is as good as the same in both runs.
void list_if_blunt(const Pairing& pairing, const std::string& name, const Judgement& judgement,
                   const std::optional<TensorView>& before, const TensorView& after);

}  // namespace rankwise::recording
