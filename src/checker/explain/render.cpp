#include <fmt/format.h>

#include <array>
#include <map>
#include <ranges>

#include "checker/explain/explain.h"
#include "checker/explain/mismatch.h"
#include "checker/explain/progress.h"

namespace rankwise::collective_log {
namespace {

constexpr size_t kMostRows = 8;
constexpr size_t kMostFrames = 4;
constexpr size_t kMostHistories = 3;
constexpr ptrdiff_t kHistory = 3;

constexpr std::array kCauses = {"mismatch", "absent", "cycle", "swapped", "extra", "refused"};
constexpr std::array kStatuses = {"started", "under way", "waiting", "done", "failed", "refused"};

const char* name_of(Cause cause) { return kCauses.at(static_cast<size_t>(cause)); }

std::string line_for(const Logs& logs, CallRef call) {
  return fmt::format(
      "{} on {} at {}: {}{}",
      describe(logs.arguments[call->arguments], call->direction, call->peer, call->tag),
      printable(logs.groups[call->group].name), where(logs.frames[call->frames]),
      call->async != 0 ? "async, " : "", kStatuses.at(static_cast<size_t>(call->status)));
}

std::string error_line(const Logs& logs, CallRef call) {
  const std::string error = backend_error(logs, call);
  return error.empty() ? "" : "      the backend said: " + error + "\n";
}

/// The last calls before the fault, of a few ranks: first the blamed, then one from each other
/// line.
std::vector<Side> histories(const Logs& logs, const Fault& fault) {
  std::vector<int> ranks = {fault.ranks[0]};
  const auto same_call = [](CallRef a, CallRef b) {
    return a->frames == b->frames && a->arguments == b->arguments;
  };
  for (const Side& side : sides_of(fault.calls, same_call)) {
    if (std::ranges::count(ranks, side[0].rank) == 0) ranks.push_back(side[0].rank);
  }
  std::vector<Side> all;
  for (const int rank : ranks) {
    const auto& entries = logs.ranks[rank].entries;
    const auto own = std::ranges::find(fault.calls, rank, &CallRef::rank);
    const ptrdiff_t end =
        own == fault.calls.end() ? std::ssize(entries) : own->entry - entries.data();
    if (end == 0 || all.size() == kMostHistories) continue;
    Side& history = all.emplace_back();
    for (ptrdiff_t i = std::max<ptrdiff_t>(0, end - kHistory); i < end; ++i) {
      history.push_back({rank, &entries[i]});
    }
  }
  return all;
}

std::string draw_cycle(const Logs& logs, const Fault& fault) {
  std::string text;
  const size_t shown = std::min(fault.cycle_length, kMostRows);
  for (size_t i = 0; i < shown; ++i) {
    const CallRef call = fault.calls[i];
    text +=
        fmt::format("  {} rank {}  {}\n", i == 0 ? "+->" : "|  ", call.rank, line_for(logs, call));
    if (i + 1 < fault.cycle_length) text += "  |     | waits for\n  |     v\n";
  }
  if (shown < fault.cycle_length) {
    text += fmt::format("  |   {} more\n", fault.cycle_length - shown);
  }
  return text + "  |     | waits for\n  +-----+\n";
}

std::string list_calls(const Logs& logs, const Fault& fault, const Palette& palette) {
  std::map<std::pair<uint32_t, std::string>, size_t> row_of;
  std::vector<Side> rows;
  for (size_t i = fault.cycle_length; i < fault.calls.size(); ++i) {
    const CallRef call = fault.calls[i];
    const auto [row, is_new] =
        row_of.try_emplace({call->frames, line_for(logs, call)}, rows.size());
    (is_new ? rows.emplace_back() : rows[row->second]).push_back(call);
  }
  std::string text;
  for (size_t i = 0; i < std::min(rows.size(), kMostRows); ++i) {
    const CallRef call = rows[i][0];
    text += fmt::format("  {}  {}\n", palette.bold(describe_ranks(ranks_of(rows[i]))),
                        line_for(logs, call));
    const auto frames = parse_frames(logs.frames[call->frames]);
    for (size_t depth = 0; depth < std::min(frames.size(), kMostFrames); ++depth) {
      text += palette.faint("      " + printable(frames[depth].text)) + "\n";
    }
    text += error_line(logs, call);
  }
  if (rows.size() > kMostRows) text += fmt::format("  and {} more\n", rows.size() - kMostRows);
  return text;
}

/// Where the ranks stand that may be waiting for one without a log.
void note_last_calls(const Logs& logs, std::vector<std::string>& notes) {
  std::map<std::string, std::vector<int>> ranks_in;
  for (int rank = 0; rank < std::ssize(logs.ranks); ++rank) {
    const RankLog& log = logs.ranks[rank];
    if (log.state == RankState::Finished || log.state == RankState::Unknown ||
        log.entries.empty() || !is_queued(log.entries.back()))
      continue;
    ranks_in[mention(logs, {rank, &log.entries.back()})].push_back(rank);
  }
  for (const auto& [call, ranks] : ranks_in | std::views::take(kMostRows))
    notes.push_back(
        fmt::format("The last call of {}, {}, may not have ended.", describe_ranks(ranks), call));
}

std::vector<std::string> notes_of(const Explanation& explanation) {
  auto notes = explanation.logs->notes;
  if (explanation.fault) return notes;
  if (explanation.is_inconclusive()) note_last_calls(*explanation.logs, notes);
  for (const auto& [state, words] :
       {std::pair{RankState::Running, "Still running"},
        {RankState::Raised, "Ended with an error"},
        {RankState::Terminated, "Ended by SIGTERM"},
        {RankState::Died, "Killed, crashed, or running on another host"}}) {
    std::vector<int> ranks;
    for (int rank = 0; rank < std::ssize(explanation.logs->ranks); ++rank) {
      if (explanation.logs->ranks[rank].state == state) ranks.push_back(rank);
    }
    if (!ranks.empty()) notes.push_back(fmt::format("{}: {}.", words, describe_ranks(ranks)));
  }
  return notes;
}

int64_t count_calls(const Logs& logs) {
  int64_t calls = 0;
  for (const auto& log : logs.ranks) calls += std::ssize(log.entries);
  return calls;
}

}  // namespace

std::string render_text(const Explanation& explanation, const Palette& palette) {
  const Logs& logs = *explanation.logs;
  std::string text;
  if (const auto& fault = explanation.fault) {
    text = fmt::format("{}: {}{}{} ({})\n{}\n\n", palette.bad("fault"), name_of(fault->cause),
                       fault->field.empty() ? "" : " of ", fault->field,
                       describe_ranks(fault->ranks), fault->detail);
    if (fault->cycle_length > 0) text += draw_cycle(logs, *fault);
    text += list_calls(logs, *fault, palette);
    for (const Side& history : histories(logs, *fault)) {
      text += fmt::format("\nBefore that, on rank {}:\n", history[0].rank);
      for (const CallRef call : history)
        text += "  " + line_for(logs, call) + "\n" + error_line(logs, call);
    }
  } else if (explanation.is_inconclusive()) {
    text = fmt::format("{}: {} prove no fault, but not every one of {} left a whole log\n",
                       palette.unsure("inconclusive"), counted(count_calls(logs), "call"),
                       counted(std::ssize(logs.ranks), "rank"));
  } else {
    text = fmt::format("{}: no fault in {} of {}\n", palette.good("ok"),
                       counted(count_calls(logs), "call"), counted(std::ssize(logs.ranks), "rank"));
  }
  for (const auto& note : notes_of(explanation)) {
    text += palette.unsure("note") + ": " + note + "\n";
  }
  return text;
}

nlohmann::ordered_json to_json(const Explanation& explanation) {
  using Json = nlohmann::ordered_json;
  const Logs& logs = *explanation.logs;
  const auto append = [&](Json& list, const Side& calls) {
    for (const CallRef call : calls) {
      list.push_back({{"rank", call.rank},
                      {"op", logs.arguments[call->arguments].op},
                      {"where", where(logs.frames[call->frames])},
                      {"detail", line_for(logs, call)}});
      if (const std::string error = backend_error(logs, call); !error.empty())
        list.back()["error"] = error;
    }
  };
  Json findings = Json::array();
  if (const auto& fault = explanation.fault) {
    Json finding = {{"cause", name_of(fault->cause)}};
    if (!fault->field.empty()) finding["field"] = fault->field;
    finding["ranks"] = fault->ranks;
    finding["detail"] = fault->detail;
    append(finding["calls"], fault->calls);
    finding["before"] = Json::array();
    for (const Side& history : histories(logs, *fault)) append(finding["before"], history);
    findings.push_back(finding);
  }
  const char* without_fault = explanation.is_inconclusive() ? "inconclusive" : "ok";
  return {{"verdict", explanation.fault ? "fault" : without_fault},
          {"checked", count_calls(logs)},
          {"findings", findings},
          {"notes", notes_of(explanation)}};
}

}  // namespace rankwise::collective_log
