#pragma once

#include <span>
#include <vector>

#include "rankwise/layout.h"
#include "rankwise/placement.h"

namespace rankwise {

/// The layers of each chunk of each stage, as `[stage][chunk]`.
using Parts = std::vector<std::vector<Range>>;

/// Deals the layers out by count, and the last stages take the leftovers. With `balance` and
/// `costs`, the costliest part is instead as cheap as it can be.
Parts partition_layers(int layers, const Layout& layout, std::span<const double> costs = {});

/// Throws unless `costs` is empty, or has a finite amount of work for each layer.
void check_costs(std::span<const double> costs, int layers);

}  // namespace rankwise
