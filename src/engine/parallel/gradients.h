#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "engine/parallel/builder.h"
#include "engine/parallel/microbatch_sum.h"
#include "engine/parallel/rank.h"

namespace rankwise {

/// Gradients that lie in one flat buffer and are reduced alike.
struct Bucket {
  std::vector<ParameterPtr> parameters;
  at::Tensor flat;
  /// The ranks on other stages that hold a tied parameter, with this one.
  Group tied;
  /// How often its parameters occur in layers, and how many of those are done in this step.
  int uses = 0;
  int uses_done = 0;
  /// The sum over data replicas, once that has begun.
  std::optional<Pending> reduction;

  const Parameter& first() const { return *parameters.front(); }
};

/// The gradients of one rank's trainable parameters.
class Gradients {
 public:
  /// Gives each parameter its `kept_gradient`.
  Gradients(Rank& rank, const std::vector<ParameterPtr>& parameters,
            const std::vector<Chunk>& chunks);

  void zero();

  /// These go around the pass that finds a layer's gradients. The second takes over what autograd
  /// has left in tensors of its own.
  void open(const StageLayer& layer);
  void close(const StageLayer& layer);
  /// Starts to reduce-scatter the layer's sharded gradients. With `is_final`, also to sum each
  /// other bucket that no layer will add to again.
  void start_reduce(const StageLayer& layer, bool is_final);
  /// Adds the rows that are on their way to the kept gradients.
  void finish_scatters();

  /// Sums the terms: over the tensor grid, then over data replicas, then over tied layers.
  void reduce();
  void scale(double factor);
  /// Of the reduced gradient of the whole model, each element counted once.
  double norm();

  std::span<const Bucket> buckets() const { return {buckets_.data(), own_buckets_}; }

 private:
  /// A layer's way to a parameter's gradient.
  struct Use {
    ParameterPtr parameter;
    /// The parameter itself or, for its second use with same bits, a twin that is reduced apart.
    ParameterPtr holder;
    Bucket* bucket = nullptr;
    std::optional<MicrobatchSum> sum;
  };

  struct Scatter {
    Use* use;
    at::Tensor whole, rows;
    Pending pending;
  };

  /// Returns the twins.
  std::vector<ParameterPtr> find_uses(const std::vector<Chunk>& chunks);
  void start_sum(Bucket& bucket);

  Rank& rank_;
  /// Those of the parameters, and then those of the twins.
  std::vector<Bucket> buckets_;
  size_t own_buckets_;
  std::map<const StageLayer*, std::vector<Use>> uses_;
  std::vector<Scatter> scatters_;
};

}  // namespace rankwise
