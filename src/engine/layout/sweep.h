#pragma once

#include <cstdint>
#include <vector>

#include "engine/layout/rules.h"

namespace rankwise {

/// Layouts that work for the model: every split of up to `most_ranks` over dp, pp, tp and mode at
/// least once, and every pair of values of the other options that can occur together.
std::vector<Layout> sweep_layouts(int64_t most_ranks, const Capacity& capacity);

}  // namespace rankwise
