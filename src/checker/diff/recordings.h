#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "rankwise/report.h"

namespace rankwise {

struct RecordingDiffOptions {
  /// The reference again in float64 or, if it is in float64, in float32. Empty for none.
  std::filesystem::path calibrate;
  /// These replace the noise as the allowance of everything that is not replayed.
  std::optional<double> rtol;
  std::optional<double> atol;
  /// Globs of names to leave out.
  std::vector<std::string> ignore;
  /// REGEX=TEXT, applied to the candidate's names.
  std::vector<std::string> rename;
  /// GLOB=PLACEMENT, for weights whose placement cannot be inferred.
  std::vector<std::string> place;
};

/// Aligns the recording of a parallel run with that of a serial one, and judges it.
Report diff_recordings(const std::filesystem::path& reference,
                       const std::filesystem::path& candidate,
                       const RecordingDiffOptions& options = {});

}  // namespace rankwise
