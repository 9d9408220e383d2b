#pragma once

#include <optional>
#include <string>

#include "checker/check/guide.h"

// A run that loads a checkpoint is held to the reference from the step that made it.
namespace rankwise::check {

struct Resumption {
  /// Of the reference's, how many the run has behind it.
  int skipped_steps = 0;
  /// Whether the run loaded weights that the reference never has, and is taken for a fresh start.
  bool is_unreached = false;
  /// Why the runs cannot be compared, if they cannot.
  std::string doubt;
};

/// The name and sketch of a trained weight that the run loaded, and the reference begins without.
std::optional<nlohmann::json> loaded_weight(const Guide& guide);

/// For a reference that does not reach that weight.
Resumption unreached(const Guide& guide);

}  // namespace rankwise::check
