#pragma once

#include "diff/recording/pairing.h"

namespace rankwise::recording {

/// The weights and the optimizer's state after `step`, against the reference's optimizer replayed
/// on the candidate's own gradients.
Judgements judge_updates(const Pairing& pairing, int step);

}  // namespace rankwise::recording
