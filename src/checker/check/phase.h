#pragma once

#include <string>

#include "checker/check/check.h"
#include "checker/check/comparison.h"
#include "checker/check/resumption.h"
#include "rankwise/error.h"

namespace rankwise::check {

/// A program failed.
class RunFailed : public Error {
 public:
  using Error::Error;

  /// On one line: what failed, the innermost line of the user's, and the error.
  std::string summary() const;
};

/// The runs of one precision: the candidate, the reference as it is (the probe), the reference
/// following the candidate, and that again in wider types (the calibration run).
class Phase {
 public:
  Phase(const CheckOptions& options, const Workspace& workspace, Runner& runner, bool is_wide)
      : options_(options), workspace_(workspace), runner_(runner), is_wide_(is_wide) {}

  /// Returns whether it computes in 16 bits.
  bool record_candidate();
  Report follow_and_judge();

 private:
  std::filesystem::path folder(const std::string& run) const;
  Guide guide_with(const DataChoice& data) const;
  void run(const std::string& name, std::string what, const nlohmann::json& more);
  void require_steps(const std::string& name, std::string_view what) const;
  /// Runs the reference as it is, and on to where the run resumes it, if it does.
  Resumption probe();
  /// Runs the reference as it follows, and as often again as an alarm calls for.
  Report follow(const Guide& guide, nlohmann::json settings);
  /// Lets the reference follow in other ways, where one of them may explain an alarm.
  void second_guess(const Guide& guide, const nlohmann::json& settings, Report& report);
  /// In wider types or, failing that, on moved weights. `settings` is left as that run had it.
  void calibrate(const Guide& guide, nlohmann::json& settings);
  /// Nothing if it fails: it would only have confirmed an alarm.
  std::optional<RunLog> try_run(const std::string& name, const std::string& what,
                                const nlohmann::json& settings);
  /// Each of these four returns whether it could.
  bool resample(nlohmann::json settings, References& references);
  bool run_jittered(nlohmann::json settings, References& references);
  /// Runs the reference on each data-parallel rank's rows.
  bool run_shares(const Guide& guide, nlohmann::json settings, References& references);
  bool run_reversed(const Guide& guide, nlohmann::json settings, References& references);

  const CheckOptions& options_;
  const Workspace& workspace_;
  Runner& runner_;
  bool is_wide_;
};

}  // namespace rankwise::check
