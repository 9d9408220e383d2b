#pragma once

#include "checker/check/phase_runs.h"

// Runs the reference as it follows the candidate, and as often again as an alarm calls for.
namespace rankwise::check {

/// How far a report that is not `equal` is pursued.
enum class Pursuit {
  /// Until its alarm is confirmed, and its mistake named.
  Alarm,
  /// Only while it may yet be `equal`.
  Equality,
};

Report follow(PhaseRuns& runs, const Guide& guide, nlohmann::json settings, Pursuit pursuit);

/// Rows that are joined in the wrong order look like a loss that each rank takes on its own.
bool may_lie_in_the_order(const Report& report, const DataPlan& data);

/// The run contradicts itself, whatever the reference computes.
bool is_between_replicas(const Finding& finding);

}  // namespace rankwise::check
