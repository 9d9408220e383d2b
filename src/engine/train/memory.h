#pragma once

#include <cstdint>
#include <vector>

#include "rankwise/engine.h"

namespace rankwise {

/// The bytes that one rank keeps from step to step.
struct RankMemory {
  int64_t parameters = 0;
  int64_t gradients = 0;
  /// Moments, and master weights where those are apart from the parameters.
  int64_t optimizer = 0;
  /// Under ZeRO-2 and 3, the most that it holds beside those, of the layers that are at work.
  int64_t gathered = 0;
};

/// For every rank, without starting any or allocating anything.
std::vector<RankMemory> memory_by_rank(const Model& model, const Layout& layout,
                                       at::ScalarType dtype);

/// Throws if the ranks, with `serial_copies` of a serial run's state beside them, are to share this
/// machine's memory and plainly cannot.
void check_memory(const Model& model, const EngineOptions& options, const LaunchOptions& launch,
                  int serial_copies);

}  // namespace rankwise
