#pragma once

#include "checker/check/state_map.h"

// Ranks may hand their optimizers gradients that still differ, and reduce afterwards.
namespace rankwise::check {

/// Whether each rank has all of this gradient, and not all have the same.
bool is_apart(const StateMap& map, const WholeTensor& whole, int step);

/// Whether all ranks have the same bits of this weight after `step`.
bool has_one_value(const StateMap& map, const WholeTensor& whole, int step);

/// Whether gradients that would have parted the weights have left them alike, under SGD or an
/// update by hand. The ranks have then reduced a copy of the gradients, or averaged the weights.
bool keeps_weights_alike(const StateMap& map, int step);

}  // namespace rankwise::check
