#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <vector>

#include "common/checkpoint/checkpoint.h"
#include "engine/layout/schedule.h"
#include "engine/parallel/builder.h"
#include "engine/parallel/microbatch.h"
#include "engine/parallel/weights.h"
#include "engine/train/optimizer.h"
#include "engine/train/schedules.h"

namespace rankwise {

/// Throws unless an engine can be made of these.
void check_options(const Model& model, const EngineOptions& options, c10::DeviceType device);

/// An `Engine` from the inside. `verify` calls the phases of a step one by one, and looks between.
class EngineCore {
 public:
  EngineCore(Engine& owner, World& world, Model whole_model, EngineOptions engine_options);

  void zero_grad();
  /// The mean loss. In training, it also adds the gradients.
  double run(const Batch& batch, bool training, Probe* probe = nullptr);

  /// Reduces the gradients, runs their handlers, and returns their norm.
  double finish_gradients();
  /// Updates one slot, unless the norm is not finite.
  void update(OptimizerSlot& slot, double grad_norm) const;
  /// Updates every slot, and finishes the step.
  StepResult apply(double grad_norm);
  /// Publishes the weights, and moves the counters and the loss scale on.
  StepResult finish_step(double grad_norm);

  /// `extra` is kept in the checkpoint's state, under "run".
  void save(const std::filesystem::path& run_folder, int keep, const nlohmann::json& extra);
  void load(const Checkpoint& checkpoint);

  const Model model;
  const EngineOptions options;
  Rank rank;

 private:
  Engine& owner_;
  Builder builder_;
  std::vector<Chunk> chunks_;

 public:
  const std::vector<ParameterPtr> parameters;
  Weights weights;
  Gradients gradients;
  Optimizer optimizer;
  LossScale loss_scale;
  int64_t steps = 0;
  /// The steps that were not skipped.
  int64_t updates = 0;
  /// Batches since the last step; each draws its own dropout masks.
  int64_t batches = 0;

 private:
  std::vector<ParameterPtr> make_parameters();
  void initialize(const Parameter& parameter, const Shard& shard, const at::Tensor& local) const;
  void find_ties();

  std::vector<Action> training_actions_, evaluation_actions_;
  bool reduced_ = false;
  bool has_batch_ = false;
};

}  // namespace rankwise
