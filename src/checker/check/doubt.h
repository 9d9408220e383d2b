#pragma once

#include <string>

namespace rankwise::check {

/// What shows that a doubt was needless. A gradient also serves for the forward pass.
enum class Proof {
  None,
  /// Each gradient that differs has a cause, or an output differs before any guess. It takes this
  /// where some rows may be followed rightly and others not.
  Cause,
  /// Some matrix's gradient is the reference's, or a multiple of it, and no output differs.
  Gradient,
  /// That, or the replicas of a gradient differ.
  Replicas,
  /// The model's output is the reference's.
  Forward
};

/// Why a step's gradients may differ with no fault in the candidate: something was not followed,
/// or only by a guess. It never keeps a step whose gradients agree from being equal.
struct Doubt {
  std::string text;
  Proof lifted_by = Proof::None;
};

}  // namespace rankwise::check
