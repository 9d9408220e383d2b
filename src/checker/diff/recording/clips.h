#pragma once

#include "checker/diff/recording/pairing.h"

// The norms by which torch's functions clip the gradients.
namespace rankwise::recording {

struct Norms {
  Judgements judgements;
  /// The runs clip alike, so their norms must mean the same.
  bool share_limits = true;
};

Norms judge_norms(const Pairing& pairing, int step);

/// The most that torch's guard takes from a gradient that `run` clips.
double guard_share_in(const Run& run, int step);

bool bites(const Run& run, int step);

/// Why the findings may only be the rounding of a norm over one flat bucket, or "".
std::string doubt_from_flat_norm(const Pairing& pairing, int step, const Judgements& judgements);

}  // namespace rankwise::recording
