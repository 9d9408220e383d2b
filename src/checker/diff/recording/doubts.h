#pragma once

#include <string>

#include "checker/diff/recording/pairing.h"

// A doubt says why a step's judgements prove nothing. It is empty if they stand.
namespace rankwise::recording {

/// The first that applies to those of forward and backward.
std::string doubt_about_passes(const Pairing& pairing, int step, const Judgements& judgements);

/// Noise on gradients or weights excuses a difference with no cause, but not replicas that part.
std::string doubt_from_noise(const Pairing& pairing, int step, const Judgements& judgements);

}  // namespace rankwise::recording
