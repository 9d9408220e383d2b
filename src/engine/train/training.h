#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "common/checkpoint/checkpoint.h"
#include "engine/train/settings.h"

namespace rankwise {

struct StepMetrics {
  /// 0 in a run of no steps, which only evaluates.
  int64_t step = 0;
  double loss = 0;
  StepResult result;
  double tokens_per_s = 0;
  /// The scale that this step used, in fp16.
  std::optional<double> loss_scale;
  /// The held-out loss before the run's first update, and after this step's.
  std::optional<double> initial_eval_loss, eval_loss;

  nlohmann::ordered_json json() const;
};

/// Both are called on rank 0 only.
struct TrainingListener {
  std::function<void(const StepMetrics&, int64_t total_steps)> on_step;
  std::function<void(const std::string&)> on_news;
};

/// The settings that `checkpoint` was trained with, over which flags may then be laid.
Settings settings_of(const Checkpoint& checkpoint);

/// Trains a language model to its last step, or until SIGTERM, and saves it.
void train(const Settings& settings, const std::optional<Checkpoint>& resumed,
           const TrainingListener& listener);

}  // namespace rankwise
