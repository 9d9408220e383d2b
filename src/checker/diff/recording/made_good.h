#pragma once

#include <string>

#include "checker/diff/recording/pairing.h"

namespace rankwise::recording {

/// Why gradients that are unreduced or scaled may be no fault: the step ends with the reference's
/// weights all the same. Empty if it does not, or if the weights could not show it.
std::string doubt_from_weights(const Pairing& pairing, int step, const Judgements& judgements);

}  // namespace rankwise::recording
