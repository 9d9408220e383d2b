#pragma once

#include <string>

#include "checker/diff/recording/pairing.h"

// A doubt says why a step's judgements prove nothing. It is empty if they stand.
namespace rankwise::recording {

/// The first that applies to those of forward and backward.
std::string doubt_about_passes(const Pairing& pairing, int step, const Judgements& judgements);

/// The same for those of the weights, the optimizer's state and the buffers.
std::string doubt_about_state(const Pairing& pairing, int step, const Judgements& judgements);

}  // namespace rankwise::recording
