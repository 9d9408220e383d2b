#include "engine/parallel/layer_pass.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "engine/kernels/differentiable.h"

namespace rankwise {
namespace {

at::Tensor random_state(c10::Device device) {
  at::Generator generator =
      at::globalContext().defaultGenerator(device.is_cuda() ? device : at::kCPU);
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

/// Refuses a layer whose second forward pass would not be as its first.
class RepeatGuard {
 public:
  RepeatGuard(const StageLayer& layer, c10::Device device)
      : layer_(layer), device_(device), random_state_(random_state(device)) {
    for (const ParameterPtr& parameter : layer.parameters) {
      versions_.push_back(parameter->value._version());
    }
  }

  void check() const {
    if (!at::equal(random_state_, random_state(device_))) {
      fail(
          "recompute=1 cannot repeat a layer that draws from torch's global random generator. Use "
          "rankwise::dropout, or recompute=0.");
    }
    for (size_t i = 0; i < versions_.size(); ++i) {
      if (layer_.parameters[i]->value._version() == versions_[i]) continue;
      fail("recompute=1 would change {} twice, since the forward pass does. Use recompute=0.",
           printable(layer_.parameters[i]->name));
    }
  }

 private:
  const StageLayer& layer_;
  c10::Device device_;
  at::Tensor random_state_;
  std::vector<int64_t> versions_;
};

}  // namespace

LayerPass::LayerPass(Tensors inputs) : inputs_(std::move(inputs)) {
  for (at::Tensor& input : inputs_) {
    if (input.defined()) input = input.detach().requires_grad_(input.requires_grad());
  }
}

Tensors LayerPass::run(const StageLayer& layer, const Microbatch& microbatch) const {
  // Copies, so that a layer may work in place on what is a leaf only because a graph starts here.
  Tensors copies;
  for (const at::Tensor& input : inputs_) copies.push_back(input.defined() ? input.clone() : input);
  Tensors outputs = layer.run(copies, microbatch);
  for (at::Tensor& output : outputs) {
    const auto will_be_freed = [&](const ParameterPtr& parameter) {
      return parameter->shards_value() && output.defined() && output.is_alias_of(parameter->value);
    };
    if (std::ranges::any_of(layer.parameters, will_be_freed)) output = output.clone();
  }
  return outputs;
}

Tensors LayerPass::forward(const StageLayer& layer, const Microbatch& microbatch,
                           bool will_recompute) {
  will_recompute_ = will_recompute;
  if (!will_recompute) return run(layer, microbatch);
  const RepeatGuard guard(layer, microbatch.state().rank.device());
  Tensors outputs = run(layer, microbatch);
  guard.check();
  return outputs;
}

void LayerPass::keep(const Tensors& outputs) {
  for (const at::Tensor& output : outputs) {
    needs_gradient_.push_back(output.defined() && output.requires_grad());
    if (needs_gradient_.back()) expected_.push_back({output.sizes().vec(), output.scalar_type()});
  }
  if (!will_recompute_) outputs_ = outputs;
}

void LayerPass::recompute(const StageLayer& layer, MicrobatchState state) {
  state.probe = nullptr;
  outputs_ = run(layer, Microbatch(state));
}

Tensors LayerPass::backward(Tensors gradients, Rank& rank, bool puts_weights_off) {
  Tensors outputs, wanted;
  for (size_t i = 0, next = 0; i < outputs_.size(); ++i) {
    if (!needs_gradient_[i]) continue;
    if (outputs_[i].requires_grad()) {
      outputs.push_back(outputs_[i]);
      wanted.push_back(gradients[next]);
    }
    ++next;
  }
  rank.put_off_to(puts_weights_off ? &weight_work_ : nullptr);
  const auto restore = c10::make_scope_exit([&] { rank.put_off_to(nullptr); });
  run_backward(outputs, wanted);
  outputs_.clear();

  gradients.clear();
  for (const at::Tensor& input : std::exchange(inputs_, {})) {
    if (!input.defined() || !input.requires_grad()) continue;
    gradients.push_back(input.grad().defined() ? input.grad() : at::zeros_like(input));
  }
  return gradients;
}

void LayerPass::finish_weights() {
  const at::NoGradGuard no_grad;
  for (auto& work : weight_work_) std::exchange(work, nullptr)();
}

}  // namespace rankwise
