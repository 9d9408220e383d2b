#include "engine/kernels/differentiable.h"

#include <ATen/ATen.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "common/base/fail.h"

namespace rankwise {
namespace {

class ClosureNode final : public torch::autograd::Node {
 public:
  ClosureNode(const Tensors& inputs, Backward backward)
      : Node(torch::autograd::collect_next_edges(inputs)), backward_(std::move(backward)) {
    for (const at::Tensor& input : inputs) {
      versions_.emplace_back(input.unsafeGetTensorImpl()->version_counter(), input._version());
    }
  }

  Tensors apply(Tensors&& gradients) override {
    if (!backward_) {
      fail("backward ran twice through one of Rankwise's layers, which allow it once");
    }
    for (const auto& [counter, seen] : versions_) {
      if (counter.current_version() == seen) continue;
      fail("a layer's input was changed in place before backward. Use the out-of-place operation.");
    }
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].defined()) gradients[i] = input_metadata(i).zeros_like();
    }
    const at::NoGradGuard no_grad;
    Tensors results = std::exchange(backward_, nullptr)(gradients);
    results.resize(num_outputs());
    return results;
  }

  void release_variables() override { backward_ = nullptr; }
  std::string name() const override { return "rankwise::differentiable"; }

 private:
  Backward backward_;
  std::vector<std::pair<c10::VariableVersion, int64_t>> versions_;
};

/// Older releases of torch hold their nodes in shared pointers.
template <typename Node>
auto make_node(const Tensors& inputs, Backward backward) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(inputs, std::move(backward));
  } else {
    return std::make_shared<Node>(inputs, std::move(backward));
  }
}

}  // namespace

Tensors differentiable(const Tensors& inputs, const std::function<Differentiated()>& forward) {
  const bool tracked = torch::autograd::compute_requires_grad(inputs);
  Differentiated result = [&] {
    const at::NoGradGuard no_grad;
    return forward();
  }();
  // Aliases, so that neither an input nor a tensor that the closure holds becomes the node's
  // output.
  for (at::Tensor& output : result.outputs) output = output.variable_data();
  if (tracked) {
    torch::autograd::set_history(result.outputs,
                                 make_node<ClosureNode>(inputs, std::move(result.backward)));
  }
  return std::move(result.outputs);
}

at::Tensor conjugates(const at::Tensor& input,
                      const std::function<at::Tensor(const at::Tensor&)>& forward,
                      std::function<at::Tensor(const at::Tensor&)> backward) {
  return differentiable({input}, [&] {
    return Differentiated{{forward(input)},
                          [adjoint = std::move(backward)](const Tensors& gradients) {
                            return Tensors{adjoint(gradients[0])};
                          }};
  })[0];
}

void run_backward(const Tensors& outputs, const Tensors& gradients) {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  if (!outputs.empty()) torch::autograd::backward(outputs, gradients);
}

}  // namespace rankwise
