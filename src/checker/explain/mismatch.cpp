#include "checker/explain/mismatch.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <map>

namespace rankwise::collective_log {
namespace {

constexpr size_t kMostSidesTold = 4;

struct Field {
  const char* name;
  /// Whether a call has this argument at all.
  bool (*applies)(const Arguments&);
  bool (*agree)(const Arguments&, const Arguments&);
  std::string (*describe_state)(const Arguments&);
};

/// An all-to-all with splits has -1 for its rows, whose number may differ.
bool shapes_agree(const Shape& a, const Shape& b) {
  const auto has_any_rows = [](const Shape& shape) { return !shape.empty() && shape[0] == -1; };
  if (!has_any_rows(a) && !has_any_rows(b)) return same_shape(a, b);
  return a.size() != b.size() || std::equal(a.begin() + 1, a.end(), b.begin() + 1);
}

using A = const Arguments&;
constexpr std::array<Field, 6> kFields = {{
    {"op", [](A a) { return a.op != "send" && a.op != "recv"; },
     [](A a, A b) { return a.op == b.op; }, [](A a) { return "called " + a.op; }},
    {"dtype", [](A a) { return !a.dtype.empty(); }, [](A a, A b) { return a.dtype == b.dtype; },
     [](A a) { return "passed " + a.dtype; }},
    {"shape", [](A a) { return !a.shapes.empty(); },
     [](A a, A b) { return std::ranges::equal(a.shapes, b.shapes, shapes_agree); },
     [](A a) { return "passed shape " + describe(a.shapes); }},
    {"reduce_op", [](A) { return true; }, [](A a, A b) { return a.reduce_op == b.reduce_op; },
     [](A a) { return "reduced by " + a.reduce_op; }},
    {"root", [](A a) { return a.root.has_value(); }, [](A a, A b) { return a.root == b.root; },
     [](A a) { return fmt::format("named root {}", *a.root); }},
    // A group of one connects to nobody, so each rank may make its own.
    {"ranks", [](A a) { return !a.members.empty(); },
     [](A a, A b) { return a.members == b.members || a.members.size() + b.members.size() == 2; },
     [](A a) { return "made a group of " + describe_ranks(a.members); }},
}};

std::optional<Fault> check_field(const Logs& logs, std::vector<CallRef> calls, const Field& field) {
  const auto of = [&](CallRef call) -> A { return logs.arguments[call->arguments]; };
  std::erase_if(calls, [&](CallRef call) { return !field.applies(of(call)); });
  const auto sides = sides_of(calls, [&](CallRef a, CallRef b) {
    return a->arguments == b->arguments || field.agree(of(a), of(b));
  });
  if (sides.size() < 2) return std::nullopt;

  Fault fault = blame(Cause::Mismatch, sides);
  fault.field = field.name;
  std::vector<std::string> clauses;
  for (size_t i = 0; i < std::min(sides.size(), kMostSidesTold); ++i) {
    clauses.push_back(describe_ranks(ranks_of(sides[i])) + " " +
                      printable(field.describe_state(of(sides[i][0]))));
  }
  fault.detail =
      fmt::format("{}: {}.", describe_position(logs, calls[0]), fmt::join(clauses, ", but "));
  if (!of(calls[0]).members.empty()) {
    fault.detail += fmt::format(" {}", kGroupRule);
  } else if (calls[0]->direction == Direction::Collective &&
             sides[0][0]->frames != sides[1][0]->frames) {
    fault.detail += " They came from different lines, so one side may have skipped a call.";
  }
  return fault;
}

/// What each rank of an all-to-all sends must be what its peer expects.
std::optional<Fault> check_splits(const Logs& logs, const std::vector<CallRef>& calls) {
  std::map<int, size_t> local;
  for (const int member : logs.groups[calls[0]->group].members) local.emplace(member, local.size());
  std::vector<size_t> places(calls.size());
  std::ranges::transform(calls, places.begin(), [&](CallRef call) { return local[call.rank]; });
  const auto count = [](const std::vector<int64_t>& counts, size_t place) {
    return counts.size() == 1 ? counts[0] : place < counts.size() ? counts[place] : 0;
  };

  std::string detail;
  std::vector<int> conflicts(calls.size());
  int total = 0;
  for (size_t from = 0; from < calls.size(); ++from) {
    for (size_t to = 0; to < calls.size(); ++to) {
      const int64_t sent = count(logs.arguments[calls[from]->arguments].sent, places[to]);
      const int64_t expected = count(logs.arguments[calls[to]->arguments].received, places[from]);
      if (sent == expected) continue;
      ++conflicts[from];
      if (to != from) ++conflicts[to];
      if (total++ > 0) continue;
      detail = fmt::format("{}: rank {} sends {} to rank {}, which expects {}.",
                           describe_position(logs, calls[0]), calls[from].rank,
                           counted(sent, "element"), calls[to].rank, with_commas(expected));
    }
  }
  if (total == 0) return std::nullopt;
  Fault fault{.cause = Cause::Mismatch, .field = "shape", .detail = detail};
  const bool one_is_in_all = std::ranges::count(conflicts, total) == 1;
  for (size_t i = 0; i < calls.size(); ++i) {
    if (conflicts[i] > 0) fault.calls.push_back(calls[i]);
    if (conflicts[i] >= (one_is_in_all ? total : 1)) fault.ranks.push_back(calls[i].rank);
  }
  return fault;
}

}  // namespace

std::optional<Fault> find_mismatch(const Logs& logs, const std::vector<CallRef>& calls) {
  for (const Field& field : kFields) {
    if (auto fault = check_field(logs, calls, field)) return fault;
  }
  return logs.arguments[calls[0]->arguments].sent.empty() ? std::nullopt
                                                          : check_splits(logs, calls);
}

std::vector<int> ranks_of(const Side& side) {
  std::vector<int> ranks(side.size());
  std::ranges::transform(side, ranks.begin(), &CallRef::rank);
  return ranks;
}

Fault blame(Cause cause, const std::vector<Side>& sides) {
  Fault fault{.cause = cause};
  const bool has_majority = sides[0].size() > sides[1].size();
  for (size_t i = has_majority ? 1 : 0; i < sides.size(); ++i) {
    fault.calls.insert(fault.calls.end(), sides[i].begin(), sides[i].end());
  }
  fault.ranks = ranks_of(fault.calls);
  if (has_majority) fault.calls.insert(fault.calls.end(), sides[0].begin(), sides[0].end());
  return fault;
}

std::string describe_position(const Logs& logs, CallRef call) {
  const std::string group = describe(logs.groups[call->group]);
  if (call->direction == Direction::Collective) {
    return fmt::format("{} {} of group {}", call->tag == kNewGroupTag ? "Subgroup" : "Collective",
                       call->sequence, group);
  }
  const bool sends = call->direction == Direction::Send;
  return fmt::format("Message {} from rank {} to rank {} on group {}", call->sequence,
                     sends ? call.rank : call->peer, sends ? call->peer : call.rank, group);
}

}  // namespace rankwise::collective_log
