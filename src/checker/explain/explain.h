#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "checker/explain/fault.h"
#include "checker/trace/reader.h"
#include "common/base/text.h"

namespace rankwise::collective_log {

struct Explanation {
  std::unique_ptr<Logs> logs;
  /// The first; what follows it is its aftermath.
  std::optional<Fault> fault;

  /// Whether no fault is proven, and a rank's log is missing or damaged.
  bool is_inconclusive() const;
};

Explanation explain(Logs logs);

/// A job that still runs is read twice, a moment apart, so that a passing wait is not a hang.
Explanation explain_folder(const std::filesystem::path& folder);

std::string render_text(const Explanation& explanation, const Palette& palette = {});
nlohmann::ordered_json to_json(const Explanation& explanation);

}  // namespace rankwise::collective_log
