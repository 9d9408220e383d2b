#pragma once

#include "checker/diff/recording/pairing.h"

// The state that no gradient reaches: buffers, and the weights of models that are never trained,
// such as moving averages. It is paired by name.
namespace rankwise::recording {

Judgements judge_buffers(const Pairing& pairing, int step);

}  // namespace rankwise::recording
