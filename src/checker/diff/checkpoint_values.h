#pragma once

#include <optional>
#include <string>

#include "common/numeric/compare.h"
#include "common/sharding/sharded_tensor.h"
#include "rankwise/report.h"

namespace rankwise {

struct TensorDiff {
  Measurement measurement;
  /// Set exactly when the two differ.
  std::optional<Finding> finding;
  /// NaN and infinite values that both have, in the same places.
  int64_t shared_nonfinite = 0;
};

/// Compares two tensors of any shardings element by element, in place. Without a tolerance, it
/// allows what rounding to the narrower of their dtypes explains.
TensorDiff diff_tensor(const std::string& name, const ShardedTensor& candidate,
                       const ShardedTensor& reference,
                       const std::optional<Tolerance>& tolerance_given);

}  // namespace rankwise
