#include "engine/parallel/pipeline.h"

#include <ATen/ATen.h>

#include "common/base/fail.h"
#include "engine/kernels/differentiable.h"
#include "engine/parallel/boundary.h"

namespace rankwise {
namespace {

void call(const Hooks::Hook& hook, const Microbatch& microbatch) {
  if (hook) hook(microbatch);
}

Tensors needing_gradients(Tensors tensors) {
  std::erase_if(tensors, [](const at::Tensor& tensor) { return !tensor.requires_grad(); });
  return tensors;
}

class Executor {
 public:
  Executor(const Stage& stage, const BatchState& batch, double loss_weight)
      : stage_(stage),
        batch_(batch),
        layout_(batch.rank.mesh().layout),
        boundary_(batch.rank),
        loss_weight_(loss_weight) {}

  void run(const Action& action) {
    const MicrobatchState state{batch_, action.chunk, action.microbatch};
    const Microbatch microbatch(state);
    const int part =
        action.chunk * layout_.pp + state.mesh().pipeline.coordinate(batch_.rank.index());
    const MessageKey in{action.pass, part, action.microbatch};
    const MessageKey out{action.pass, part + (action.pass == Pass::Forward ? 1 : -1),
                         action.microbatch};
    switch (action.verb) {
      case Verb::Receive:
        inbox_[in] = boundary_.receive(in, expected(in, microbatch));
        if (!layout_.overlap) inbox_[in].wait();
        break;
      case Verb::Compute:
        outbox_ = action.pass == Pass::Forward ? forward(in, microbatch) : backward(in, microbatch);
        if (layout_.pp == 1) inbox_[out] = boundary_.send(out, outbox_, false);
        break;
      case Verb::Send:
        last_send_.wait();
        last_send_ =
            boundary_.send(out, outbox_, action.pass == Pass::Forward && !stage_.model.boundary);
        if (!layout_.overlap) last_send_.wait();
        break;
    }
  }

  double finish() {
    last_send_.wait();
    return loss_.defined() ? loss_.item<double>() : 0;
  }

 private:
  /// What a forward pass leaves for its backward: only the tensors that carry gradients.
  struct Live {
    Tensors inputs, outputs;
  };

  bool is_last(int part) const { return part == layout_.pp * layout_.chunks - 1; }

  std::optional<Descriptions> expected(const MessageKey& key, const Microbatch& microbatch) {
    Descriptions descriptions;
    if (key.pass == Pass::Backward) {
      for (const auto& output : live_.at({key.part, key.microbatch}).outputs) {
        descriptions.push_back({output.sizes().vec(), output.scalar_type()});
      }
      return descriptions;
    }
    if (!stage_.model.boundary) return std::nullopt;
    for (Shape& shape : stage_.model.boundary(microbatch)) {
      descriptions.push_back({std::move(shape), batch_.dtype, batch_.training});
    }
    return descriptions;
  }

  Tensors take(const MessageKey& key) {
    return boundary_.take(std::move(inbox_.extract(key).mapped()));
  }

  /// Holds `outputs` to the shapes that the model gave, since the next stage trusts those.
  void check_declared(Tensors& outputs, const MessageKey& key, const Microbatch& microbatch) {
    const auto declared = expected(key, microbatch);
    if (!declared) return;
    for (at::Tensor& output : outputs) {
      if (batch_.training && output.is_floating_point() && !output.requires_grad()) {
        output = output.detach().requires_grad_();
      }
    }
    if (describe_all(outputs) == *declared) return;
    std::vector<Shape> shapes;
    for (const auto& output : outputs) shapes.push_back(output.sizes().vec());
    fail(
        "part {} of the model returned the shapes {}, and Model::boundary gives {}, all in the "
        "working dtype. Correct it, or leave it out to have shapes exchanged.",
        key.part, shapes, stage_.model.boundary(microbatch));
  }

  at::Tensor loss_of(const Tensors& outputs, const Microbatch& microbatch) {
    call(stage_.hooks.before_loss, microbatch);
    auto loss = stage_.model.loss(outputs, microbatch);
    if (loss.numel() != 1) {
      fail("the loss has shape {}. Return one number: the sum over the microbatch.",
           loss.sizes().vec());
    }
    call(stage_.hooks.after_loss, microbatch);
    if (stage_.hooks.on_outputs) stage_.hooks.on_outputs(microbatch, outputs, loss);
    const auto term = loss.detach().to(at::kDouble);
    loss_ = loss_.defined() ? loss_ + term : term;
    return loss;
  }

  Tensors forward(const MessageKey& key, const Microbatch& microbatch) {
    Tensors inputs;
    if (key.part > 0) {
      inputs = take(key);
    } else {
      for (const auto& name : stage_.model.inputs) inputs.push_back(microbatch.local_input(name));
    }
    call(stage_.hooks.before_forward, microbatch);
    // Copies, so that a layer may work in place on what is a leaf only because a stage starts here.
    Tensors outputs;
    for (const auto& input : inputs) outputs.push_back(input.clone());
    for (const Layer& layer : stage_.chunks[microbatch.chunk()]) {
      outputs = layer(outputs, microbatch);
    }
    call(stage_.hooks.after_forward, microbatch);

    if (is_last(key.part)) {
      outputs = {loss_of(outputs, microbatch)};
    } else {
      check_declared(outputs, key, microbatch);
    }
    if (batch_.training) {
      live_[{key.part, key.microbatch}] = {needing_gradients(inputs), needing_gradients(outputs)};
    }
    return outputs;
  }

  Tensors backward(const MessageKey& key, const Microbatch& microbatch) {
    const Live live = std::move(live_.extract({key.part, key.microbatch}).mapped());
    Tensors gradients;
    if (!is_last(key.part)) {
      gradients = take(key);
    } else if (live.outputs.empty()) {
      fail("the loss does not depend on any parameter. Compute it from the model's outputs.");
    } else {
      gradients = {at::full_like(live.outputs[0], loss_weight_)};
    }
    call(stage_.hooks.before_backward, microbatch);
    run_backward(live.outputs, gradients);
    stage_.take_gradients();
    call(stage_.hooks.after_backward, microbatch);

    Tensors results;
    for (const auto& input : live.inputs) {
      results.push_back(input.grad().defined() ? input.grad() : at::zeros_like(input));
    }
    return results;
  }

  const Stage& stage_;
  const BatchState& batch_;
  const Layout& layout_;
  const Boundary boundary_;
  double loss_weight_;

  std::map<MessageKey, PendingTransfer> inbox_;
  std::map<std::pair<int, int>, Live> live_;
  /// The last pass's results. Its send comes before the next pass.
  Tensors outbox_;
  PendingTransfer last_send_;
  at::Tensor loss_;
};

}  // namespace

double run_actions(const std::vector<Action>& actions, const Stage& stage, const BatchState& batch,
                   double loss_weight) {
  const at::AutoGradMode mode(batch.training);
  Executor executor(stage, batch, loss_weight);
  for (const Action& action : actions) executor.run(action);
  return executor.finish();
}

}  // namespace rankwise
