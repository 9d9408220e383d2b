#pragma once

#include <functional>

#include "rankwise/verify.h"

namespace rankwise {

/// Called on rank 0 as each step starts.
using StepListener = std::function<void(int step)>;

/// One rank's part in `verify`, for a job that is already running. All ranks get the report.
Report verify_on(World& world, const Model& model, const Batches& batches,
                 const VerifyOptions& options, const StepListener& listener = {});

Report verify(const Model& model, const Batches& batches, const VerifyOptions& options,
              const StepListener& listener);

}  // namespace rankwise
