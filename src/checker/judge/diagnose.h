#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/numeric/compare.h"
#include "common/sharding/sharded_tensor.h"
#include "rankwise/report.h"

namespace rankwise {

/// A count that a wrong scale may turn out to be, such as {"the data-parallel degree", 4}.
/// Without a meaning, it is only tried as a divisor.
struct Degree {
  std::string meaning;
  int count = 1;
};

struct DiagnosisOptions {
  /// The relative L2 error that a cause may leave unexplained. Rounding to the narrower of the two
  /// dtypes is always allowed for.
  double allowed = 0;
  std::vector<Degree> degrees;
  /// The value before the optimizer's step, if the tensors are the values after it.
  std::optional<TensorView> before;
  /// Of the two tensors, if the caller has it. Most causes are then ruled out without a pass.
  std::optional<Comparison> comparison;
};

struct Diagnosis {
  Cause cause = Cause::Unknown;
  std::optional<double> factor;
  /// A clause that reads on from the tensor's name, such as "is 2 times the reference".
  std::string detail;
};

/// Tests one cause after another on two tensors that differ, in values or in shape. It reads them a
/// block at a time; of replicas it reads the first.
Diagnosis diagnose(const ShardedTensor& candidate, const ShardedTensor& reference,
                   const DiagnosisOptions& options = {});

/// For a candidate whose replicas differ: `Unreduced` if they add up to the reference. The detail,
/// if there is one, reads on from "differs between ranks 0 and 1, ".
Diagnosis diagnose_replicas(const ShardedTensor& candidate, const ShardedTensor& reference,
                            const DiagnosisOptions& options = {});

/// The tensor that the distinct replicas of `tensor` add up to.
ShardedTensor sum_of_replicas(const ShardedTensor& tensor);

/// The two tensors must have one shape.
ErrorMap map_error(const ShardedTensor& candidate, const ShardedTensor& reference);

}  // namespace rankwise
