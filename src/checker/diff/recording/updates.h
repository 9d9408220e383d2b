#pragma once

#include "checker/diff/recording/pairing.h"

namespace rankwise::recording {

/// The weights and the optimizer's state after `step`, against the reference's optimizer replayed
/// on the candidate's own gradients.
Judgements judge_updates(const Pairing& pairing, int step);

/// Whether the reference's optimizers leave `weight` alone in this step, and the candidate's too.
bool is_idle(const Pairing& pairing, const Weight& weight, int step);

}  // namespace rankwise::recording
