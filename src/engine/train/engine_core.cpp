#include "engine/train/engine_core.h"

#include <ATen/ATen.h>

#include <cmath>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "engine/layout/layer_actions.h"
#include "engine/parallel/pipeline.h"
#include "engine/parallel/shard_ops.h"

namespace rankwise {
namespace {

bool reduces_in_backward(const EngineOptions& options) {
  return options.reduce_in_backward && options.layout.dp * options.layout.cp > 1;
}

/// A chunk is one layer to the executor, unless something happens between its layers.
std::vector<Chunk> as_executed(std::vector<Chunk> chunks, const EngineOptions& options) {
  if (zero_stage(options.layout) < 2 && !options.layout.recompute &&
      !reduces_in_backward(options) && !options.same_bits) {
    for (Chunk& chunk : chunks) chunk = fused(chunk);
  }
  return chunks;
}

}  // namespace

void check_options(const Model& model, const EngineOptions& options, c10::DeviceType device) {
  const at::ScalarType type = options.dtype;
  if (type != at::kFloat && type != at::kDouble && type != at::kBFloat16 && type != at::kHalf) {
    fail("cannot train in {}. Use fp32, fp64, bf16 or fp16.", c10::toString(type));
  }
  if (options.same_bits) {
    if (type == at::kDouble) fail("same-bits has no kernels for fp64. Use fp32, bf16 or fp16.");
    if (device != c10::kCPU)
      fail("same-bits has kernels only for the CPU. Use that, or --same-bits=false.");
    check_same_bits(options.layout, model);
  }
  check_layout(options.layout, model);
  check_options(options.optimizer);
}

EngineCore::EngineCore(Engine& owner, World& world, Model whole_model, EngineOptions engine_options)
    : model(std::move(whole_model)),
      options(std::move(engine_options)),
      rank(world, mesh_of(options.layout, model, options.same_bits)),
      owner_(owner),
      builder_(rank.mesh(), rank.index(), options.seed),
      chunks_(as_executed(builder_.build(model), options)),
      parameters(make_parameters()),
      weights(rank, parameters),
      gradients(rank, parameters, chunks_),
      optimizer(rank, parameters, options.optimizer,
                std::bind_front(&EngineCore::initialize, this)) {
  const Layout& layout = options.layout;
  const int stage = rank.mesh().pipeline.coordinate(rank.index());
  StageOutline outline{.has_loss = stage == layout.pp - 1,
                       .reduces_in_backward = reduces_in_backward(options)};
  for (const Chunk& chunk : chunks_) outline.layer_counts.push_back(static_cast<int>(chunk.size()));
  const auto own_actions = [&](const Orders& passes) {
    return by_layer(with_transfers(passes, layout)[stage], layout, outline);
  };
  training_actions_ = own_actions(training_orders(layout));
  evaluation_actions_ = own_actions(evaluation_orders(layout));
  if (options.dtype == at::kHalf) {
    loss_scale.value = static_cast<float>(options.loss_scaling.initial);
  }
  for (const ParameterPtr& parameter : parameters) parameter->init.values.reset();
}

void EngineCore::initialize(const Parameter& parameter, const Shard& shard,
                            const at::Tensor& local) const {
  const at::NoGradGuard no_grad;
  const Init& init = parameter.init;
  at::Tensor whole = model.weights ? model.weights(parameter.name) : at::Tensor();
  if (!whole.defined()) whole = init.values;
  if (!whole.defined()) {
    init.std > 0 ? local.copy_(random_normal(shard, builder_.random_key(parameter.name), init.std))
                 : local.fill_(init.constant);
    return;
  }
  if (whole.sizes() != at::IntArrayRef(parameter.shape)) {
    fail("the weights given for {} have shape {}, and the model needs {}",
         printable(parameter.name), whole.sizes().vec(), parameter.shape);
  }
  copy_shard(whole, shard, local);
}

std::vector<ParameterPtr> EngineCore::make_parameters() {
  for (const ParameterPtr& parameter : builder_.parameters()) {
    at::Tensor& value = parameter->value;
    const bool is_integer = value.defined() && !value.is_floating_point();
    const Shard shard = parameter->value_placement().shard(parameter->shape, rank.index());
    const auto local = at::empty(
        shard.local_shape(),
        at::dtype(is_integer ? value.scalar_type() : options.dtype).device(rank.device()));
    initialize(*parameter, shard, local);
    const auto read = parameter->shards_value() ? local.new_empty({0}) : local;
    if (value.defined()) {
      value.set_data(read);  // an adopted module keeps this handle
    } else {
      value = read.requires_grad_();
    }
    parameter->kept_value = parameter->shards_value() ? local : value;
  }
  find_ties();
  return builder_.parameters();
}

void EngineCore::find_ties() {
  std::vector<std::string> names;
  for (const ParameterPtr& parameter : builder_.parameters()) names.push_back(parameter->name);
  const auto lists = all_gather_text(rank.group(rank.mesh().pipeline), nlohmann::json(names).dump(),
                                     rank.device());
  std::map<std::string, std::vector<int>> holders;
  for (int stage = 0; stage < std::ssize(lists); ++stage) {
    for (const auto& name : nlohmann::json::parse(lists[stage])) holders[name].push_back(stage);
  }
  for (const ParameterPtr& parameter : builder_.parameters()) {
    parameter->stages = holders[parameter->name];
  }
}

void EngineCore::zero_grad() {
  gradients.zero();
  reduced_ = has_batch_ = false;
}

double EngineCore::run(const Batch& batch, bool training, Probe* probe) {
  if (training && reduced_) fail("the gradients are still the last step's. Call zero_grad first.");
  if (training && std::exchange(has_batch_, true) &&
      (options.reduce_in_backward || options.same_bits)) {
    fail(
        "with {}, a step takes one batch. Call step and zero_grad first, or "
        "accumulate with the layout's microbatches.",
        options.same_bits ? "same_bits" : "reduce_in_backward");
  }
  const int64_t examples = count_examples(batch);
  const double terms = batch.loss_terms.value_or(examples);
  const double weight = terms > 0 ? 1 / terms : 0;
  const RandomKey random = RandomKey(options.seed).with("dropout").with(steps).with(batches);
  if (training) ++batches;

  const Stage stage{model, chunks_, options, weights, gradients};
  return weight * run_actions(training ? training_actions_ : evaluation_actions_, stage,
                              {rank, batch, examples, options.dtype, training, random, probe},
                              weight * loss_scale.value);
}

double EngineCore::finish_gradients() {
  if (reduced_) {
    fail("step has already used these gradients. Call zero_grad and forward_backward first.");
  }
  reduced_ = true;
  gradients.reduce();
  if (loss_scale.value != 1) gradients.scale(1 / static_cast<double>(loss_scale.value));
  for (const auto& handler : options.gradient_handlers) handler(owner_);
  return gradients.norm();
}

void EngineCore::update(OptimizerSlot& slot, double grad_norm) const {
  if (std::isfinite(grad_norm)) optimizer.update(slot, updates, grad_norm);
}

StepResult EngineCore::apply(double grad_norm) {
  for (OptimizerSlot& slot : optimizer.slots()) update(slot, grad_norm);
  return finish_step(grad_norm);
}

StepResult EngineCore::finish_step(double grad_norm) {
  const StepResult result{grad_norm, learning_rate(options.optimizer, updates),
                          !std::isfinite(grad_norm)};
  if (!result.skipped) {
    optimizer.publish(gradients.buckets());
    ++updates;
  }
  if (options.dtype == at::kHalf) loss_scale.update(options.loss_scaling, result.skipped);
  ++steps;
  batches = 0;
  return result;
}

}  // namespace rankwise
