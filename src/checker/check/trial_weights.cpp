#include "checker/check/trial_weights.h"

#include <fmt/format.h>

#include <set>

#include "common/weights/names.h"

namespace rankwise::check {
namespace {

/// A write up to `step` that was taken for an update on all ranks, though no optimizer stepped.
const Entry* early_write(const RunLog& run, int step) {
  std::map<int, int> ranks_by_step;
  for (const Entry* fact : run.facts("written_early")) {
    if (fact->step <= step && ++ranks_by_step[fact->step] == run.world()) return fact;
  }
  return nullptr;
}

/// Whether all ranks hold the same values in a weight by the time of their first update.
bool is_restored(const RunLog& run, const std::string& weight) {
  std::map<std::string, std::set<int>> ranks_by_digest;
  for (const Entry* fact : run.facts("restored")) {
    for (const auto& [name, digest] : fact->fields.at("digests").items()) {
      if (without_wrappers(name) != weight) continue;
      std::set<int>& ranks = ranks_by_digest[digest];
      ranks.insert(fact->rank);
      if (std::ssize(ranks) == run.world()) return true;
    }
  }
  return false;
}

}  // namespace

std::string doubt_from_trial_weights(const Guide& guide, const Finding& root) {
  if (root.kind == Kind::Weight && root.cause == Cause::ReplicasDiffer &&
      is_restored(guide.candidate, root.name)) {
    return fmt::format(
        "{} differs between the ranks in the first pass, and not at the update, as when each tries "
        "its own sample of the weights. Turn that off for the check",
        root.name);
  }
  for (const RunLog* run : {&guide.candidate, &guide.probe}) {
    const Entry* write = root.mistake.empty() ? early_write(*run, root.step) : nullptr;
    if (write == nullptr) continue;
    return fmt::format(
        "in step {}, {} {}, but the write at {} was taken for an update, though the optimizer had "
        "not stepped. If it changes the weights only for a pass, as in SAM, turn that off for the "
        "check",
        root.step, root.name, root.detail, write->fields.at("where").get<std::string>());
  }
  return "";
}

}  // namespace rankwise::check
