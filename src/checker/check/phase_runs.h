#pragma once

#include <optional>
#include <string>

#include "checker/check/check.h"
#include "checker/check/guide.h"
#include "rankwise/error.h"

namespace rankwise::check {

/// A program failed.
class RunFailed : public Error {
 public:
  using Error::Error;

  /// On one line: what failed, the innermost line of the user's, and the error.
  std::string summary() const;
};

/// Starts the runs of one precision, and keeps the log of each in a folder of its name.
class PhaseRuns {
 public:
  PhaseRuns(const CheckOptions& options, const Workspace& workspace, Runner& runner, bool is_wide)
      : options_(options), workspace_(workspace), runner_(runner), is_wide_(is_wide) {}

  const CheckOptions& options() const { return options_; }
  bool is_wide() const { return is_wide_; }
  bool has_own_reference() const { return runner_.has_own_reference(); }
  std::filesystem::path folder(const std::string& run) const;
  /// From the runs "candidate" and "probe".
  Guide guide_with(const DataChoice& data) const;

  /// `what` names the run to the user.
  void run(const std::string& name, std::string what, const nlohmann::json& more);
  void require_steps(const std::string& name, std::string_view what) const;
  /// Nothing if it fails: it would only have confirmed an alarm.
  std::optional<RunLog> try_run(const std::string& name, const std::string& what,
                                const nlohmann::json& settings);

 private:
  const CheckOptions& options_;
  const Workspace& workspace_;
  Runner& runner_;
  bool is_wide_;
};

}  // namespace rankwise::check
