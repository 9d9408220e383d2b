#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/base/random.h"
#include "engine/kernels/row_sums.h"
#include "engine/parallel/collect.h"
#include "engine/parallel/parameter.h"
#include "engine/parallel/rank.h"
#include "rankwise/model.h"

namespace rankwise {

/// What `verify` sees of a rank's forward passes.
struct Probe {
  std::vector<LocalTensor> activations;
  /// Discrete choices, such as a token's experts, which rounding alone can flip.
  std::vector<LocalTensor> choices;
  /// Choices that a reference takes over from the run in place of its own.
  std::map<std::string, at::Tensor> imposed;
};

/// What the passes over one batch have in common.
struct BatchState {
  Rank& rank;
  const Batch& batch;
  int64_t examples;
  at::ScalarType dtype;
  bool training;
  RandomKey random;
  Probe* probe;
};

/// The token rows of each rank along a side's exchange axis. Empty where all hold the same rows.
struct RowCounts {
  Shape stream, inner;
  LeafRows leaf_rows;
};

/// Microbatches are one more axis of the mesh, beyond the ranks. So a placement on that larger
/// mesh, taken at `position`, says which part of the global batch's activation a tensor is.
struct MicrobatchState : BatchState {
  int chunk;
  int index;
  /// What the factory of the running layer has declared.
  const std::vector<ParameterPtr>& parameters;
  /// With same bits, those that it has used so far.
  mutable std::vector<const Parameter*> used;

  const Mesh& mesh() const { return rank.mesh(); }
  int position() const { return rank.index() + index * mesh().world.size; }
  int64_t whole_rows() const { return examples * batch.rows_per_example; }
  /// Of sums over tokens.
  LeafRows leaf_rows() const { return mesh().same_bits ? batch.rows_per_example : LeafRows(); }

  /// Of a matrix with a row for each token.
  Placement placement(const Side& side) const;
  /// Of one with a row for each example, whose features are split in runs of `unit`.
  Placement example_placement(const Side& side, int64_t unit = 1) const;
  /// This microbatch's examples, or those that this rank has on `side`, in the global batch.
  Range own_examples(const Side& side = {}) const;
  int64_t row_count(const Side& side) const;
  /// This rank's part of `rows`, which has one for each token of the microbatch.
  at::Tensor rows_on(const Side& side, const at::Tensor& rows) const;
  RowCounts row_counts() const;
  Shape stream_shape(int64_t width) const;
  /// If documents are packed, [this rank's inner sequences, their whole length]: each token's
  /// place in its own. Otherwise undefined.
  at::Tensor packed_positions() const;
  /// The places of this rank's inner tokens: [sequences, its tokens of each], or [1, ...] for all.
  at::Tensor inner_positions() const;

  /// Which elements of its part of a tensor this rank keeps, by their place in the whole.
  at::Tensor dropout_mask(const std::string& name, const Shape& whole, const Placement& placed,
                          double probability) const;
  /// The layer is about to apply `parameter` to so many rows of `side`. Throws for another layer's,
  /// which is neither gathered nor reduced for this one, and for a use that same bits cannot order.
  void begin_use(const ParameterPtr& parameter, const Side& side, int64_t rows) const;
  void observe(const std::string& name, const Side& side, const at::Tensor& activation) const;
  /// `own`, unless this is a reference that is told the run's choice.
  at::Tensor choose(const std::string& name, const Side& side, const at::Tensor& own) const;
};

/// The number of examples. Throws unless all tensors agree on it.
int64_t count_examples(const Batch& batch);

}  // namespace rankwise
