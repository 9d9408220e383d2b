#pragma once

#include <functional>
#include <string>
#include <vector>

#include "checker/check/runner.h"
#include "checker/check/state_map.h"
#include "checker/check/workspace.h"
#include "rankwise/report.h"

namespace rankwise::check {

/// How a 16-bit program is checked: widened to fp32 for its logic, as it is for its precision.
enum class Precision { Both, Wide, Own };

struct CheckOptions {
  int first_step = 1;
  int last_step = 3;
  Precision precision = Precision::Both;
  AlignmentRules rules;
  /// Mistakes that the user means, such as "batch_statistics".
  std::vector<std::string> accepted;
  /// Python files that register adaptors.
  std::vector<std::filesystem::path> adaptors;
  /// Called once for each precision, before the reference follows.
  std::function<void(const StateMap&)> show_map = [](const StateMap& /*map*/) {};
  std::function<void(const std::string&)> progress = [](const std::string& /*text*/) {};
};

/// Runs a candidate, then a reference that follows it, and judges the one by the other.
Report check(CheckOptions options, const Workspace& workspace, Runner& runner);

}  // namespace rankwise::check
