#include "checker/explain/explain.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "checker/explain/mismatch.h"
#include "checker/explain/progress.h"

namespace rankwise::collective_log {
namespace {

constexpr std::chrono::seconds kSecondLook{1};

/// Tells one call from all others, in every reading of a job's logs.
std::pair<int, int64_t> mark_of(CallRef call) { return {call.rank, call->time}; }

size_t count_calls(const Logs& logs, const std::vector<int>& ranks) {
  size_t count = 0;
  for (const int rank : ranks)
    count += rank < std::ssize(logs.ranks) ? logs.ranks[rank].entries.size() : 0;
  return count;
}

/// Whether a job that runs has got over the wait that it was in `before`.
bool has_passed(const Explanation& before, const Explanation& now) {
  const Fault& fault = *now.fault;
  const auto runs = [&](int rank) { return now.logs->ranks[rank].state == RankState::Running; };
  const bool is_a_wait = fault.cause == Cause::Absent || fault.cause == Cause::Cycle;
  if (!is_a_wait || std::ranges::none_of(fault.ranks, runs)) return false;
  if (std::ranges::count(fault.calls, mark_of(before.fault->calls[0]), mark_of) == 0) return true;
  const std::vector<int> callers = ranks_of(fault.calls);
  return std::ranges::all_of(fault.calls, [](CallRef call) { return is_queued(*call.entry); }) &&
         count_calls(*now.logs, callers) > count_calls(*before.logs, callers);
}

}  // namespace

bool Explanation::is_inconclusive() const {
  return !fault && std::ranges::count(logs->ranks, RankState::Unknown, &RankLog::state) > 0;
}

Explanation explain(Logs logs) {
  Explanation explanation{std::make_unique<Logs>(std::move(logs))};
  const Lanes lanes(*explanation.logs);
  auto& fault = explanation.fault;
  fault = find_disagreement(lanes);
  if (!fault) fault = find_hang(lanes);
  if (fault) std::ranges::sort(fault->ranks);
  if (fault && !fault->is_proven) {
    explanation.logs->notes.push_back(fault->detail);
    fault.reset();
  }
  return explanation;
}

Explanation explain_folder(const std::filesystem::path& folder) {
  Explanation first = explain(read_folder(folder));
  if (!first.fault ||
      std::ranges::count(first.logs->ranks, RankState::Running, &RankLog::state) == 0)
    return first;
  std::this_thread::sleep_for(kSecondLook);
  Explanation second = explain(read_folder(folder));
  if (second.fault && has_passed(first, second)) second.fault.reset();
  return second;
}

}  // namespace rankwise::collective_log
