#pragma once

#include "checker/diff/recording/pairing.h"

namespace rankwise::recording {

/// The gradients before clipping, their norm, and the gradients that the optimizer found.
Judgements judge_gradients(const Pairing& pairing, int step);

/// Why the findings may only be the rounding of a norm over one flat bucket, or "".
std::string doubt_from_flat_norm(const Pairing& pairing, int step, const Judgements& judgements);

}  // namespace rankwise::recording
