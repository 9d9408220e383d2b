#pragma once

#include <vector>

#include "engine/models/language_model.h"
#include "rankwise/layout.h"

namespace rankwise {

struct StepSize {
  int64_t batch = 0;
  int64_t seq_len = 0;
  at::ScalarType dtype = at::kFloat;
};

/// What a training step costs a rank, as the CPU's kernels run it.
struct Footprint {
  /// The most bytes of activations that are alive at once.
  int64_t activations = 0;
  /// If no element travels more often than it must.
  int64_t sent = 0;
};

/// For each stage, of its ranks with the most tokens. Experts are taken to get equal shares.
std::vector<Footprint> footprint_by_stage(const LanguageModel& model, const Layout& layout,
                                          const StepSize& step);

}  // namespace rankwise
