#pragma once

#include <string>
#include <vector>

#include "engine/parallel/builder.h"
#include "engine/parallel/matmul.h"

namespace rankwise {

/// Linear layers that read the same input, and so share its communication. The tensor-parallel
/// mode supplies the matmul.
class Linear {
 public:
  enum class Direction { Expand, Contract };
  struct Output {
    std::string name;
    Features features;
  };

  Linear(Builder& builder, Direction direction, Features in, const std::vector<Output>& outputs,
         const LinearOptions& options);

  Tensors operator()(const at::Tensor& x, Rank& rank, const RowCounts& rows) const;
  Tensors operator()(const at::Tensor& x, const Microbatch& microbatch) const;

  const Matrix& matrix() const { return matrices_->front(); }

 private:
  Direction direction_;
  std::shared_ptr<std::vector<Matrix>> matrices_ = std::make_shared<std::vector<Matrix>>();
};

}  // namespace rankwise
