#pragma once

#include <optional>
#include <string>

#include "checker/judge/checker.h"

namespace rankwise {

/// An allowance is a share of the whole norm, so a few huge elements, as 1e9 for "none yet", hide
/// errors in the others. Lists a tensor that has passed, if those others do differ.
void list_if_behind_sentinels(Checker& checker, const std::string& name, const ShardedTensor& after,
                              const TensorView& expected, const std::optional<TensorView>& before);

}  // namespace rankwise
