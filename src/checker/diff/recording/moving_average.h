#pragma once

#include <optional>
#include <vector>

#include "checker/diff/recording/carried.h"
#include "checker/diff/recording/replay.h"

// Free runs drift apart by as much as an average moves in a step. But an average follows from its
// own run's weights, at a rate that the reference shows.
namespace rankwise::recording {

/// The weights that `entry` of the reference may be an average of: those named most like it.
std::vector<const Weight*> likely_sources(const Pairing& pairing, const Entry& entry);

/// What the candidate must have, if the reference has moved `state` toward one of its sources, or
/// copied that.
std::optional<Replayed> replay_average(const Pairing& pairing, const Carried& state);

}  // namespace rankwise::recording
