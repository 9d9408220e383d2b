#pragma once

#include "checker/diff/recording/pairing.h"

namespace rankwise::recording {

/// The gradients before clipping, their norm, and the gradients that the optimizer found.
Judgements judge_gradients(const Pairing& pairing, int step);

}  // namespace rankwise::recording
