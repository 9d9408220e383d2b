#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "rankwise/launch.h"
#include "rankwise/layout.h"
#include "rankwise/model.h"

namespace rankwise {

/// AdamW as in `torch.optim`, with decay only on tensors of two or more dimensions.
struct OptimizerOptions {
  double lr = 3e-4;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
  /// The largest norm of the whole model's gradient; 0 is off.
  double clip = 1;

  int64_t warmup_steps = 0;
  /// The step at which a cosine decay reaches `min_lr`, and stays; 0 is off.
  int64_t decay_steps = 0;
  double min_lr = 0;
  /// If positive, beta2 after k updates is at least 1 - k^-beta2_growth.
  double beta2_growth = 0;
};

/// Dynamic loss scaling, which is used in fp16.
struct LossScaling {
  double initial = 65536;
  double growth = 2;
  double backoff = 0.5;
  /// Clean steps in a row before the scale grows.
  int growth_interval = 1000;
  /// Overflows since the last growth before the scale backs off.
  int hysteresis = 1;
  double least = 1;
  double most = 16777216;
};

/// Called around each pass of a stage, on the ranks that run it. Each is optional.
struct Hooks {
  using Hook = std::function<void(const Microbatch&)>;
  Hook before_forward, after_forward, before_loss, after_loss, before_backward, after_backward;
  /// Gets this rank's part of the model's outputs and its summed loss, for metrics.
  std::function<void(const Microbatch&, const Tensors& outputs, const at::Tensor& loss)> on_outputs;
};

class Engine;

struct EngineOptions {
  Layout layout;
  /// With bf16 and fp16, master weights and gradients are fp32.
  at::ScalarType dtype = at::kFloat;
  uint64_t seed = 0;
  OptimizerOptions optimizer;
  LossScaling loss_scaling;
  Hooks hooks;
  /// Run in `step` on the reduced, unscaled gradients, before the norm is taken.
  std::vector<std::function<void(Engine&)>> gradient_handlers;
  /// Reduces each gradient as soon as backward has finished it. A step then takes one batch.
  bool reduce_in_backward = false;
  /// Gives the serial run's bytes, or refuses the layout. A step then takes one batch.
  bool same_bits = false;
};

/// One rank's part of a parameter. Under `zero` 2 and 3, the rows that it updates.
struct LocalParameter {
  std::string name;
  Shard shard;
  at::Tensor value;
  /// Undefined if the parameter is frozen.
  at::Tensor gradient;
};

struct StepResult {
  /// Before clipping.
  double grad_norm = 0;
  double lr = 0;
  /// The gradient was not finite, so nothing was updated.
  bool skipped = false;
};

class EngineCore;

/// Trains one rank's part of a model. All ranks make the same calls, with the same arguments.
class Engine {
 public:
  Engine(World& world, const Model& model, const EngineOptions& options = {});
  ~Engine();

  void zero_grad();
  /// Adds the gradient of the batch's mean loss, and returns that loss on every rank.
  double forward_backward(const Batch& batch);
  /// Reduces and clips the gradients, and updates the weights.
  StepResult step();
  /// The batch's mean loss, without dropout or gradients.
  double evaluate(const Batch& batch);

  /// Calls of `step` so far, also before a checkpoint that was loaded.
  int64_t steps() const;
  std::vector<LocalParameter> parameters() const;
  /// This rank's group of a kind that `rankwise plan` lists, such as "data".
  Group group(const std::string& kind);

  /// Adds a checkpoint to `run_folder`, which all ranks must see, and keeps the last `keep`.
  void save(const std::filesystem::path& run_folder, int keep = 3);
  /// Continues from a checkpoint, or a run folder's latest, saved under any layout.
  void load(const std::filesystem::path& folder);

  /// For the library itself.
  EngineCore& core() { return *core_; }

 private:
  std::unique_ptr<EngineCore> core_;
};

}  // namespace rankwise
