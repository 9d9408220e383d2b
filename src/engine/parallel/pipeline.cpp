#include "engine/parallel/pipeline.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include "common/base/fail.h"
#include "engine/kernels/differentiable.h"
#include "engine/parallel/boundary.h"
#include "engine/parallel/layer_pass.h"

namespace rankwise {
namespace {

void call(const Hooks::Hook& hook, const Microbatch& microbatch) {
  if (hook) hook(microbatch);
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
    const StageLayer& layer = stage_.chunks[action.chunk][action.layer];
    const MicrobatchState state{batch_, action.chunk, action.microbatch, layer.parameters};
    const Microbatch microbatch(state);
    const MessageKey in = input_of(action);
    switch (action.verb) {
      case Verb::Receive:
        inbox_[in] = boundary_.receive(in, expected(in, microbatch));
        if (!layout_.overlap) inbox_[in].wait();
        break;
      case Verb::Send:
        last_send_.wait();
        last_send_ = boundary_.send(output_of(action), std::exchange(carried_, {}),
                                    action.pass == Pass::Forward && !stage_.model.boundary);
        if (!layout_.overlap) last_send_.wait();
        break;
      case Verb::Gather:
        stage_.weights.start_gather(layer);
        break;
      case Verb::Release:
        stage_.weights.release(layer);
        break;
      case Verb::Recompute:
        stage_.weights.wait_for(layer);
        live_.at(key_of(action)).recompute(layer, state);
        break;
      case Verb::Reduce:
        stage_.gradients.start_reduce(layer,
                                      stage_.options.reduce_in_backward &&
                                          action.microbatch == layout_.microbatch_count() - 1);
        break;
      case Verb::Compute:
        compute(action, layer, microbatch);
        break;
    }
  }

  Tensors finish() {
    last_send_.wait();
    stage_.gradients.finish_scatters();
    return std::move(losses_);
  }

 private:
  /// Chunk, microbatch and layer.
  using LayerKey = std::array<int, 3>;

  static LayerKey key_of(const Action& a) { return {a.chunk, a.microbatch, a.layer}; }
  int last_layer(int chunk) const { return static_cast<int>(stage_.chunks[chunk].size()) - 1; }

  MessageKey input_of(const Action& action) const {
    const int stage = batch_.rank.mesh().pipeline.coordinate(batch_.rank.index());
    return {action.pass, action.chunk * layout_.pp + stage, action.microbatch};
  }

  MessageKey output_of(const Action& action) const {
    MessageKey key = input_of(action);
    key.part += action.pass == Pass::Forward ? 1 : -1;
    return key;
  }

  bool is_last(int part) const { return part == layout_.pp * layout_.chunks - 1; }

  std::optional<Descriptions> expected(const MessageKey& key, const Microbatch& microbatch) {
    if (key.pass == Pass::Backward) {
      const int chunk = microbatch.chunk();
      return live_.at({chunk, key.microbatch, last_layer(chunk)}).expected_gradients();
    }
    Descriptions descriptions;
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
    call(stage_.options.hooks.before_loss, microbatch);
    auto loss = stage_.model.loss(outputs, microbatch);
    if (loss.numel() != 1) {
      fail("the loss has shape {}. Return one number: the sum over the microbatch.",
           loss.sizes().vec());
    }
    call(stage_.options.hooks.after_loss, microbatch);
    if (stage_.options.hooks.on_outputs) stage_.options.hooks.on_outputs(microbatch, outputs, loss);
    losses_.push_back(loss.detach().to(at::kDouble).reshape({}));
    return loss;
  }

  void compute(const Action& action, const StageLayer& layer, const Microbatch& microbatch) {
    if (action.pass != Pass::Weights) stage_.weights.wait_for(layer);
    if (action.pass == weights_pass(layout_)) stage_.gradients.open(layer);
    switch (action.pass) {
      case Pass::Forward:
        return forward(action, layer, microbatch);
      case Pass::Backward:
        return backward(action, layer, microbatch);
      case Pass::Weights:
        live_.extract(key_of(action)).mapped().finish_weights();
        return stage_.gradients.close(layer);
    }
  }

  /// With one stage, nothing is sent: the next chunk finds its input here.
  void end_pass(const Action& action) {
    const MessageKey out = output_of(action);
    if (out.part < 0 || is_last(out.part - 1)) {
      carried_.clear();
    } else if (layout_.pp == 1) {
      inbox_[out] = boundary_.send(out, std::exchange(carried_, {}), false);
    }
  }

  void forward(const Action& action, const StageLayer& layer, const Microbatch& microbatch) {
    const MessageKey key = input_of(action);
    if (action.layer == 0) {
      if (key.part > 0) {
        carried_ = take(key);
      } else {
        for (const auto& name : stage_.model.inputs)
          carried_.push_back(microbatch.local_input(name));
      }
      call(stage_.options.hooks.before_forward, microbatch);
    }
    const bool ends_pass = action.layer == last_layer(action.chunk);
    const bool has_loss = ends_pass && is_last(key.part);
    LayerPass pass(std::move(carried_));
    carried_ = pass.forward(layer, microbatch, batch_.training && layout_.recompute && !has_loss);
    if (ends_pass) call(stage_.options.hooks.after_forward, microbatch);
    if (has_loss) {
      carried_ = {loss_of(carried_, microbatch)};
    } else if (ends_pass) {
      check_declared(carried_, key, microbatch);
    }
    if (batch_.training) {
      pass.keep(carried_);
      live_.emplace(key_of(action), std::move(pass));
    }
    if (ends_pass) end_pass(action);
  }

  void backward(const Action& action, const StageLayer& layer, const Microbatch& microbatch) {
    const MessageKey key = input_of(action);
    LayerPass& pass = live_.at(key_of(action));
    if (action.layer == last_layer(action.chunk)) {
      carried_ = is_last(key.part) ? Tensors{loss_gradient(pass)} : take(key);
      call(stage_.options.hooks.before_backward, microbatch);
    }
    const bool finds_gradients = weights_pass(layout_) == Pass::Backward;
    carried_ = pass.backward(std::move(carried_), batch_.rank, !finds_gradients);
    if (finds_gradients) {
      stage_.gradients.close(layer);
      live_.erase(key_of(action));
    }
    if (action.layer > 0) return;
    call(stage_.options.hooks.after_backward, microbatch);
    end_pass(action);
  }

  at::Tensor loss_gradient(const LayerPass& pass) const {
    if (pass.expected_gradients().empty()) {
      fail("the loss does not depend on any parameter. Compute it from the model's outputs.");
    }
    const Description& loss = pass.expected_gradients()[0];
    return at::full(loss.shape, loss_weight_, at::dtype(loss.dtype).device(batch_.rank.device()));
  }

  const Stage& stage_;
  const BatchState& batch_;
  const Layout& layout_;
  const Boundary boundary_;
  double loss_weight_;

  std::map<MessageKey, PendingTransfer> inbox_;
  std::map<LayerKey, LayerPass> live_;
  /// From one layer to the next and, after a pass, to its send, which comes before the next pass.
  Tensors carried_;
  PendingTransfer last_send_;
  Tensors losses_;
};

/// Of all ranks' `losses`, which each has for all its microbatches or for none.
double summed(Tensors losses, Rank& rank) {
  const Mesh& mesh = rank.mesh();
  if (mesh.stream_is_replicated() && mesh.tensor.coordinate(rank.index()) > 0) losses.clear();
  if (!mesh.same_bits) {
    const double own = losses.empty() ? 0 : at::stack(losses).sum().item<double>();
    return sum_over(rank.everyone(), own, rank.device());
  }
  const auto terms =
      at::zeros({int64_t{mesh.data.size} * mesh.layout.microbatch_count()}, at::kDouble);
  for (int index = 0; index < std::ssize(losses); ++index) {
    int64_t leaf = 0;
    for (const Axis axis : mesh.examples) {
      leaf = leaf * axis.size + axis.coordinate(rank.index() + index * mesh.world.size);
    }
    terms[leaf] = losses[index];
  }
  rank.everyone().all_reduce(terms);
  return sum_in_halves({terms.const_data_ptr<double>(), static_cast<size_t>(terms.numel())});
}

}  // namespace

double run_actions(const std::vector<Action>& actions, const Stage& stage, const BatchState& batch,
                   double loss_weight) {
  const at::AutoGradMode mode(batch.training);
  const auto unpack = c10::make_scope_exit([&] { batch.rank.packed_weights.clear(); });
  Executor executor(stage, batch, loss_weight);
  for (const Action& action : actions) executor.run(action);
  return summed(executor.finish(), batch.rank);
}

}  // namespace rankwise
