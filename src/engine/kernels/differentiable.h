#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace rankwise {

using Tensors = std::vector<at::Tensor>;

/// From the outputs' gradients to the inputs'. Those that it leaves out or undefined get none.
using Backward = std::function<Tensors(const Tensors&)>;

struct Differentiated {
  Tensors outputs;
  Backward backward;
};

/// Runs `forward` outside autograd, and makes the backward that it returns one node of the graph.
/// That runs at most once, so it may overwrite what it captured.
Tensors differentiable(const Tensors& inputs, const std::function<Differentiated()>& forward);

/// For a linear map and its adjoint.
at::Tensor conjugates(const at::Tensor& input,
                      const std::function<at::Tensor(const at::Tensor&)>& forward,
                      std::function<at::Tensor(const at::Tensor&)> backward);

/// Runs autograd on the calling thread, so that the collectives within it belong to this rank.
void run_backward(const Tensors& outputs, const Tensors& gradients);

}  // namespace rankwise
