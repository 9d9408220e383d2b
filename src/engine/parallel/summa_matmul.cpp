#include "common/sharding/shares.h"
#include "engine/kernels/product.h"
#include "engine/parallel/matmul.h"

namespace rankwise {
namespace {

/// Rank (i, j) holds block (i, j) of the stored matrix W and of every activation. Each product
/// takes one round for each block k of W's first dimension.
class Summa {
 public:
  Summa(Rank& rank, const Matrix& matrix)
      : row_(rank.group(rank.mesh().summa_row)),
        column_(rank.group(rank.mesh().summa_column)),
        weight_(*matrix.weight) {
    const Features& first = matrix.input_major ? matrix.in : matrix.out;
    heights_ = share_sizes(first.size / first.blocks, row_.size(), first.unit);
    for (int64_t& height : heights_) height *= first.blocks;
  }

  /// A W
  at::Tensor times(const at::Tensor& a) const {
    at::Tensor result;
    for (int k = 0; k < row_.size(); ++k) {
      const auto block = block_along_row(a, k);
      add_product(result, {block, weight_along_column(k)});
    }
    return result;
  }

  /// A W^T
  at::Tensor times_transpose(const at::Tensor& a) const {
    at::Tensor result;
    for (int k = 0; k < row_.size(); ++k) {
      const auto term = product(a, weight_along_column(k).t());
      row_.reduce(term, k);
      if (k == row_.rank()) result = term;
    }
    return result;
  }

  /// dW += A^T B
  void accumulate(const at::Tensor& a, const at::Tensor& b) const {
    for (int k = 0; k < row_.size(); ++k) {
      const auto term = product(block_along_row(a, k).t(), b).to(weight_.gradient.scalar_type());
      column_.reduce(term, k);
      if (k == column_.rank()) weight_.gradient.add_(term);
    }
  }

 private:
  static at::Tensor block_from(const Group& group, int root, const at::Tensor& own,
                               const Shape& shape) {
    auto block = group.rank() == root ? own.variable_data() : own.new_empty(shape);
    group.broadcast(block, root);
    return block;
  }

  at::Tensor block_along_row(const at::Tensor& a, int k) const {
    return block_from(row_, k, a, {a.size(0), heights_[k]});
  }

  at::Tensor weight_along_column(int k) const {
    return block_from(column_, k, weight_.value, {heights_[k], weight_.value.size(1)});
  }

  const Group& row_;
  const Group& column_;
  const Parameter& weight_;
  Shape heights_;
};

std::vector<Split> splits(const Mesh& mesh, const Side& /*from*/, const Side& /*to*/,
                          const Matrix& m) {
  const Features& first = m.input_major ? m.in : m.out;
  const Features& second = m.input_major ? m.out : m.in;
  return {{mesh.summa_column, 0, first.unit, first.blocks},
          {mesh.summa_row, 1, second.unit, second.blocks}};
}

Tensors forward(const Route& route, const at::Tensor& x, const std::vector<Matrix>& matrices) {
  Tensors outputs;
  for (const Matrix& matrix : matrices) {
    const Summa summa(*route.rank, matrix);
    outputs.push_back(
        matrix.with_bias(matrix.input_major ? summa.times(x) : summa.times_transpose(x)));
  }
  return outputs;
}

at::Tensor backward(const Route& route, const at::Tensor& x, const std::vector<Matrix>& matrices,
                    const Tensors& gradients) {
  at::Tensor sum;
  for (size_t i = 0; i < matrices.size(); ++i) {
    const Summa summa(*route.rank, matrices[i]);
    const bool input_major = matrices[i].input_major;
    const at::Tensor& dy = gradients[i];
    const auto dx = input_major ? summa.times_transpose(dy) : summa.times(dy);
    sum = sum.defined() ? sum.add_(dx) : dx;
    route.rank->for_weights([=] { summa.accumulate(input_major ? x : dy, input_major ? dy : x); });
  }
  return sum;
}

}  // namespace

const Matmul kSummaMatmul{splits, forward, backward};

}  // namespace rankwise
