#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checker/judge/checker.h"

// A buffer that differs from the reference's may still hold the same, in another form.
namespace rankwise {

struct BufferHistory {
  /// The candidate's buffer at the start, and after each step up to the one that is judged.
  std::vector<ShardedTensor> states;
  /// How many rows the models were fed in that step, at most.
  int64_t rows = 0;
  int world = 1;
};

/// The candidate's buffer in the reference's form.
struct RestatedBuffer {
  TensorView values;
  /// What is then not compared, as it reads on from the buffer's name, and why.
  std::string unchecked;
  std::string why;
};

/// Nothing unless some form is within the L2 distance `allowed` of `reference`.
std::optional<RestatedBuffer> restate(const BufferHistory& history, const TensorView& reference,
                                      double allowed);

/// Passes the buffer if `restate` finds a form, and lists what that leaves unchecked.
std::optional<Judgement> judge_restated(Checker& checker, const Subject& subject,
                                        const BufferHistory& history, const TensorView& reference,
                                        double allowed);

}  // namespace rankwise
