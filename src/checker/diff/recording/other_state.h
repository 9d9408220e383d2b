#pragma once

#include "checker/diff/recording/pairing.h"

namespace rankwise::recording {

/// The slots of an optimizer's state for `weight` that its replay, which gave `replayed`, left out.
Judgements judge_other_state(const Pairing& pairing, const Weight& weight, int step,
                             const Judgements& replayed);

}  // namespace rankwise::recording
