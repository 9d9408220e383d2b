#include "engine/train/schedules.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "common/base/fail.h"

namespace rankwise {

void check_options(const OptimizerOptions& o) {
  const auto at_least_zero = [](const char* name, double value) {
    if (std::isfinite(value) && value >= 0) return;
    fail("{} is {}. Give a finite number that is not negative.", name, value);
  };
  at_least_zero("lr", o.lr);
  at_least_zero("eps", o.eps);
  at_least_zero("weight-decay", o.weight_decay);
  at_least_zero("clip", o.clip);
  at_least_zero("min-lr", o.min_lr);
  at_least_zero("beta2-growth", o.beta2_growth);
  at_least_zero("warmup-steps", static_cast<double>(o.warmup_steps));
  at_least_zero("decay-steps", static_cast<double>(o.decay_steps));
  for (const auto& [name, beta] : {std::pair{"beta1", o.beta1}, std::pair{"beta2", o.beta2}}) {
    if (!(beta >= 0 && beta < 1)) {
      fail("{} is {}. Give a number from 0 up to, and without, 1.", name, beta);
    }
  }
  if (o.decay_steps > 0 && o.decay_steps <= o.warmup_steps) {
    fail(
        "decay-steps is {}, which is not after the {} warmup-steps. It is the step at which the "
        "decay ends, so give a larger one.",
        o.decay_steps, o.warmup_steps);
  }
  if (o.min_lr > 0 && o.decay_steps == 0) {
    fail("min-lr is {}, but the rate never decays to it. Give decay-steps too.", o.min_lr);
  }
}

double learning_rate(const OptimizerOptions& options, int64_t updates) {
  const auto done = static_cast<double>(updates);
  const auto warmup = static_cast<double>(options.warmup_steps);
  if (done < warmup) return options.lr * (done + 1) / warmup;
  if (options.decay_steps == 0) return options.lr;
  const double progress =
      std::min((done - warmup) / (static_cast<double>(options.decay_steps) - warmup), 1.0);
  return std::lerp(options.min_lr, options.lr, (1 + std::cos(std::numbers::pi * progress)) / 2);
}

double beta2(const OptimizerOptions& options, int64_t updates) {
  if (updates == 0 || options.beta2_growth == 0) return options.beta2;
  const double grown = 1 - std::pow(static_cast<double>(updates), -options.beta2_growth);
  return std::clamp(grown, options.beta2, std::nextafter(1.0, 0.0));
}

void LossScale::update(const LossScaling& rules, bool overflowed) {
  if (overflowed) {
    clean_steps = 0;
    if (++overflows < rules.hysteresis) return;
    value = std::max(value * static_cast<float>(rules.backoff), static_cast<float>(rules.least));
  } else if (++clean_steps == rules.growth_interval) {
    clean_steps = overflows = 0;
    value = std::min(value * static_cast<float>(rules.growth), static_cast<float>(rules.most));
  }
}

}  // namespace rankwise
