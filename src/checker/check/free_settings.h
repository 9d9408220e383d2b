#pragma once

#include <string>

namespace rankwise::check {

class Guide;

/// Whether another global batch explains how the run's values of a setting differ.
enum class Freedom {
  Fixed,
  /// It changes some of the optimizers' groups by other factors than the rest, or is a fault.
  Doubtful,
  Free
};

Freedom freedom_of(const Guide& guide, const std::string& key);

}  // namespace rankwise::check
