#pragma once

#include <string>

#include "checker/diff/recording/pairing.h"
#include "checker/diff/recording/update.h"

namespace rankwise::recording {

struct UpdateOutcome {
  Judgements judgements;
  /// Why the update is neither right nor shown to be wrong, to follow its name.
  std::string doubt;
};

/// By replay if that explains the reference's own update, and otherwise roughly against that
/// update. `entry` is the reference's updated weight.
UpdateOutcome judge_values(const Pairing& pairing, const Entry& entry, const Update& ours,
                           const Update& theirs);

}  // namespace rankwise::recording
