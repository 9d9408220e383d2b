#pragma once

#include <optional>

#include "checker/diff/checkpoint_names.h"
#include "common/weights/contents.h"
#include "rankwise/report.h"

// Master weights, which stand for the weights of a checkpoint that has them.
namespace rankwise {

/// Gives the masters that either side keeps by position their weights' names. If some would stay
/// unnamed, and both sides have the same positions, those serve better and nothing changes.
void name_masters(Contents& reference, Contents& candidate);

/// A finding if a side's working copy of a weight is not its master rounded, unless the other side
/// has the same copy.
std::optional<Finding> check_working_copies(const Contents& reference, const Contents& candidate,
                                            const NamePair& pair);

}  // namespace rankwise
