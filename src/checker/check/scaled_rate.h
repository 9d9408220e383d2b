#pragma once

#include "checker/check/gradients.h"

namespace rankwise::check {

/// Whether the run's update divides out the `factor` by which all its gradients exceed the
/// reference's, as when they are summed and the rate is divided by the world size.
bool is_divided_out(const RunComparison& runs, const std::vector<Gradient>& gradients,
                    double factor);

}  // namespace rankwise::check
