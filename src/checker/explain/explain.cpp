#include "checker/explain/explain.h"

#include <algorithm>
#include <chrono>
#include <thread>

namespace rankwise::collective_log {
namespace {

constexpr std::chrono::seconds kSecondLook{1};

/// Tells one call from all others, in every reading of a job's logs.
std::pair<int, int64_t> mark_of(CallRef call) { return {call.rank, call->time}; }

}  // namespace

Explanation explain(Logs logs) {
  Explanation explanation{std::make_unique<Logs>(std::move(logs))};
  const Lanes lanes(*explanation.logs);
  auto& fault = explanation.fault;
  fault = find_disagreement(lanes);
  if (!fault) fault = find_hang(lanes);
  if (fault) std::ranges::sort(fault->ranks);
  return explanation;
}

Explanation explain_folder(const std::filesystem::path& folder) {
  Explanation explanation = explain(read_folder(folder));
  if (!explanation.fault ||
      std::ranges::count(explanation.logs->ranks, RankState::Running, &RankLog::state) == 0) {
    return explanation;
  }
  const auto first = mark_of(explanation.fault->calls[0]);
  explanation = {};
  std::this_thread::sleep_for(kSecondLook);
  explanation = explain(read_folder(folder));
  const auto& fault = explanation.fault;
  const bool is_a_wait = fault && (fault->cause == Cause::Absent || fault->cause == Cause::Cycle);
  const auto runs = [&](int rank) {
    return explanation.logs->ranks[rank].state == RankState::Running;
  };
  if (is_a_wait && std::ranges::any_of(fault->ranks, runs) &&
      std::ranges::count(fault->calls, first, mark_of) == 0) {
    explanation.fault.reset();
  }
  return explanation;
}

}  // namespace rankwise::collective_log
