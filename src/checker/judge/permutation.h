#pragma once

#include <optional>
#include <string>

#include "checker/judge/tiling.h"

namespace rankwise {

/// Says how, if `candidate` is the reference with blocks along one dimension in another order, to
/// within the L2 distance `allowed`.
std::optional<std::string> find_block_order(const Tiling& candidate, const Tiling& reference,
                                            double allowed);

/// Whether the two hold the same values in any order, once rounded to `dtype`.
bool same_values(const Tiling& candidate, const Tiling& reference, DType dtype);

/// `value` with the precision of `dtype`.
double rounded(double value, DType dtype);

/// The elements in ascending order with NaNs last, and so the same for any permutation.
TensorView sorted(const TensorView& tensor);

}  // namespace rankwise
