#include "engine/train/schedules.h"

#include <gtest/gtest.h>

#include "support/reference_tables.h"
#include "support/scratch.h"

namespace rankwise {
namespace {

TEST(Schedules, TheRateIsInternEvosUntilTheEndAndThenHolds) {
  for (const auto& table : reference_table("optimizer_schedules", "lr")) {
    const int64_t idle = table["init_steps"];  // steps at rate 0, which we do not have
    const int64_t total = table["total_steps"];
    const OptimizerOptions options{
        .lr = table["lr"],
        .warmup_steps = static_cast<int64_t>(table["warmup_ratio"].get<double>() * total),
        .decay_steps = total - idle,
        .min_lr = table["eta_min"]};
    for (int64_t k = idle; k < std::ssize(table["values"]); ++k) {
      EXPECT_NEAR(learning_rate(options, k - idle), table["values"][std::min(k, total)],
                  1e-12 * options.lr);
    }
  }
}

TEST(Schedules, Beta2IsInternEvos) {
  for (const auto& table : reference_table("optimizer_schedules", "beta2")) {
    const OptimizerOptions options{.beta2 = table["init_beta2"], .beta2_growth = table["c"]};
    for (int64_t k = 0; k < std::ssize(table["values"]); ++k) {
      EXPECT_DOUBLE_EQ(beta2(options, k), table["values"][k]);
    }
  }
}

TEST(Schedules, TheLossScaleIsInternEvos) {
  for (const auto& t : reference_table("optimizer_schedules", "grad_scaler")) {
    const auto bound = [&](const char* key, double none) {
      return t[key].is_null() ? none : t[key].get<double>();
    };
    const LossScaling rules{t["initial_scale"],      t["growth_factor"], t["backoff_factor"],
                            t["growth_interval"],    t["hysteresis"],    bound("min_scale", 0),
                            bound("max_scale", 1e38)};
    LossScale scale{static_cast<float>(rules.initial)};
    for (size_t k = 0; k < t["overflow"].size(); ++k) {
      scale.update(rules, t["overflow"][k] == 1);
      EXPECT_EQ(scale.value, t["values"][k + 1].get<float>());
    }
  }
}

TEST(Schedules, RefuseValuesOutOfRange) {
  EXPECT_CONTAINS(error_of([] { check_options({.lr = -1}); }), "lr is -1");
  EXPECT_CONTAINS(error_of([] { check_options({.beta2 = 1}); }), "beta2 is 1");
  EXPECT_CONTAINS(error_of([] { check_options({.warmup_steps = 5, .decay_steps = 5}); }),
                  "not after the 5 warmup");
}

}  // namespace
}  // namespace rankwise
