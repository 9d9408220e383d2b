#pragma once

#include <vector>

#include "engine/parallel/microbatch.h"
#include "engine/parallel/parameter.h"
#include "rankwise/layers.h"

namespace rankwise {

/// The weights of a linear layer.
struct Matrix {
  ParameterPtr weight;
  /// Null if there is none.
  ParameterPtr bias;
  Features in, out;
  bool input_major = false;

  at::Tensor with_bias(const at::Tensor& y) const { return bias ? y.add_(bias->value) : y; }
};

/// From which side a matmul reads and to which it writes, with the rows on each.
struct Route {
  Rank* rank;
  const Side* from;
  const Side* to;
  Shape from_rows, to_rows;
  LeafRows leaf_rows;
};

/// What a tensor-parallel mode supplies: where a matrix lies, and how to multiply by it. Results
/// may be wider than the input. `backward` returns the input's gradient, and leaves those of the
/// weights to `Rank::for_weights`.
struct Matmul {
  std::vector<Split> (*splits)(const Mesh&, const Side& from, const Side& to, const Matrix&);
  Tensors (*forward)(const Route&, const at::Tensor& x, const std::vector<Matrix>&);
  at::Tensor (*backward)(const Route&, const at::Tensor& x, const std::vector<Matrix>&,
                         const Tensors& gradients);
};

/// 1D and 3D: gather the input, multiply, and sum the terms.
extern const Matmul kGatherMatmul;
/// 2D and 2.5D (van de Geijn and Watts, 1997).
extern const Matmul kSummaMatmul;

inline const Matmul& matmul_of(const Mesh& mesh) {
  return mesh.uses_summa() ? kSummaMatmul : kGatherMatmul;
}

// The steps of the first, which an embedding shares.

/// All rows along `side`'s exchange axis. `sum_terms` is its adjoint.
at::Tensor gather_rows(Rank& rank, const Side& side, const Shape& rows, const at::Tensor& x);
/// This rank's rows of the sum along `side`'s exchange axis. It may overwrite `term`.
at::Tensor sum_terms(Rank& rank, const Side& side, const Shape& rows, const at::Tensor& term);

/// This rank's rows of `x` for a sum over tokens. With same bits, which need whole examples, all
/// rows.
inline at::Tensor rows_to_sum(Rank& rank, const Side& side, const Shape& rows,
                              const at::Tensor& x) {
  return rank.mesh().same_bits ? gather_rows(rank, side, rows, x) : x;
}

/// For a layer's backward, which may run before the parameter has a gradient.
inline void add_to_gradient(Rank& rank, const ParameterPtr& parameter, const at::Tensor& term) {
  rank.for_weights([=] { parameter->gradient.add_(term); });
}

/// Whether a weight that meets so many rows at a time stays packed from one microbatch to the next.
bool keeps_weights_packed(const Mesh& mesh, int64_t rows);

/// A weight as it multiplies: its own shard, and in 3D those along the weight axis.
class GatheredWeight {
 public:
  GatheredWeight(Rank& rank, const Parameter& parameter);

  at::Tensor value() const;
  /// Lets `add(gradient)` add to the gradient of `value()`, and passes that on to the shards.
  void accumulate(const std::function<void(const at::Tensor&)>& add) const;

 private:
  const Parameter& parameter_;
  const Group& group_;
  int dim_ = 0;
  Shape lengths_;
};

}  // namespace rankwise
