#pragma once

#include "checker/diff/recording/pairing.h"

// Steps are paired by their numbers. A rank that leaves out an optimizer step has its later passes
// in the same recorded step, so nothing else in that step can be compared.
namespace rankwise::recording {

/// The findings for ranks that began `step`, but never stepped again.
Judgements judge_stall(const Pairing& pairing, int step);

/// The findings for ranks that went on to the reference's next batch. Honest programs may look so
/// too: this only names the root of a step that is wrong.
Judgements judge_overrun(const Pairing& pairing, int step);

/// Why the runs' steps cannot be paired from `step` on, if one takes an update in it that the
/// other takes in a later one, from the same gradient. Else "".
std::string doubt_from_shifted_update(const Pairing& pairing, int step);

}  // namespace rankwise::recording
