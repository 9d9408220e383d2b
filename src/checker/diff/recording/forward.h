#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checker/diff/recording/pairing.h"

// What a rank computes on the way to its loss may honestly be a slice, one term of a sum, or in a
// layout of its own, and nothing declares which. So these tensors are placed by their values, and
// serve to show where a fault begins: blame.h decides which differences count.
namespace rankwise::recording {

enum class Match {
  /// The candidate has no tensor that could be it.
  Absent,
  Full,
  /// The ranks' tensors add up to it.
  Partial,
  Differs,
};

/// The output of one of the reference's modules, over all microbatches.
struct Output {
  std::string module;
  Match match = Match::Absent;
  /// Of the ranks' tensors as they are.
  std::optional<Judgement> judgement;
  /// Of their sum, for a partial one.
  std::optional<Judgement> of_sum;
  bool random = false;
  /// Every rank has it in the reference's shape, so there is no doubt about its placement.
  bool is_whole = false;
  /// Several ranks hold the same part of it.
  bool is_replicated = false;
};

struct Forward {
  Judgements inputs;
  /// In the reference's execution order.
  std::vector<Output> outputs;
  std::optional<Judgement> loss;
  /// Those that the user added, which must match.
  Judgements named;
  /// Whether the last output differs, and the loss is its plain sum or mean, so that no gradient
  /// depends on its values.
  bool is_loss_blind = false;
  /// Outputs may differ where no gradient does: a rank may have discarded a trial pass, or some
  /// weights have been parted by rounding.
  bool may_differ_idly = false;
  /// Ranks fill their inputs up with rows or positions, so no output can be placed for sure.
  bool has_filler = false;
  /// Whether an input is further from the reference's than its noise, and yet the same data.
  bool has_inexact_inputs = false;
  /// A module whose output was not recorded drew random numbers.
  bool drew_unseen = false;
  /// For its loss, a rank drew random numbers that the reference did not.
  bool loss_drew_others = false;
  /// A module drew other random numbers in the twin than in the reference.
  bool twin_drew_others = false;
  /// The relative error that values which rounded to opposite sides of a kink could explain: in a
  /// gradient, and in what comes after them in forward.
  double flips_in_backward = 0;
  double flips_in_forward = 0;
};

Forward judge_forward(const Pairing& pairing, int step);

}  // namespace rankwise::recording
