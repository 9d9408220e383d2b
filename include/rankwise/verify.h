#pragma once

#include <functional>
#include <string>

#include "rankwise/engine.h"
#include "rankwise/report.h"

namespace rankwise {

struct VerifyOptions {
  EngineOptions engine;
  LaunchOptions launch;
  int steps = 2;
};

/// The batch of each step, counted from 1. It must depend on nothing else.
using Batches = std::function<Batch(int64_t step)>;

/// Trains `model` under the layout beside a serial run, and reports whether they agree.
Report verify(const Model& model, const Batches& batches, const VerifyOptions& options);

/// The report as `rankwise verify` prints it.
std::string describe(const Report& report);

}  // namespace rankwise
