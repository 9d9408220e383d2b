#pragma once

#include <vector>

#include "engine/parallel/parameter.h"
#include "engine/parallel/rank.h"

namespace rankwise {

/// Gradients that lie in one flat buffer and are reduced alike.
struct Bucket {
  std::vector<ParameterPtr> parameters;
  at::Tensor flat;
  /// The ranks on other stages that hold a tied parameter, with this one.
  Group tied;

  const Parameter& first() const { return *parameters.front(); }
};

/// The gradients of one rank's trainable parameters.
class Gradients {
 public:
  /// Gives each parameter its `gradient`.
  Gradients(Rank& rank, const std::vector<ParameterPtr>& parameters);

  void zero();
  /// Takes over what autograd left in a narrower dtype.
  void take_from_autograd();
  /// Sums the terms: over the tensor grid, then over tied stages, then over data replicas.
  void reduce();
  void scale(double factor);
  /// Of the reduced gradient of the whole model, each element counted once.
  double norm();

  const std::vector<Bucket>& buckets() const { return buckets_; }

 private:
  Rank& rank_;
  std::vector<Bucket> buckets_;
  std::vector<ParameterPtr> narrower_;
};

}  // namespace rankwise
