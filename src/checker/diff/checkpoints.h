#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checker/align/name_rules.h"
#include "rankwise/report.h"

namespace rankwise {

struct CheckpointDiffOptions {
  /// Either replaces the default, which allows only rounding to the narrower dtype.
  std::optional<double> rtol;
  std::optional<double> atol;
  /// Allows no difference, in values or in dtype.
  bool exact = false;
  NameRules names;
  /// The rules of `--place`, for Megatron's mp_rank folders.
  std::vector<std::string> place;
  /// Also maps where the worst tensor's error lies, which takes another pass over it.
  bool map_error = false;
};

/// Compares two checkpoints of any formats. Reports every difference, worst first.
Report diff_checkpoints(const std::filesystem::path& reference,
                        const std::filesystem::path& candidate,
                        const CheckpointDiffOptions& options = {});

}  // namespace rankwise
