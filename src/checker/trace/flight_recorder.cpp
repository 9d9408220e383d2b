#include "checker/trace/flight_recorder.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <regex>
#include <set>

#include "checker/trace/frames.h"
#include "checker/trace/operators.h"
#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/json_file.h"
#include "common/weights/pickle.h"

namespace rankwise::collective_log {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int64_t kLargestDump = 1 << 28;

/// A pickle's values may be shared or contain themselves, so `budget` bounds the copies.
json to_json(const pickle::Value& value, int depth, int64_t& budget) {
  using enum pickle::Type;
  budget -= 1 + std::ssize(value.text) / 64;
  if (depth > 8 || budget < 0) fail("it is nested too deeply");
  if (value.type == String) return value.text;
  if (value.type == Int)
    return value.integer < 0 ? json(value.integer) : json(static_cast<uint64_t>(value.integer));
  if (value.type == Bool) return value.integer != 0;
  json all;
  if (value.is_sequence()) {
    all = json::array();
    for (const auto* item : value.items) all.push_back(to_json(*item, depth + 1, budget));
  }
  const auto pairs = value.pairs();
  for (size_t i = 0; i + 1 < pairs.size(); i += 2)
    all[std::string(pairs[i]->text)] = to_json(*pairs[i + 1], depth + 1, budget);
  return all;
}

json load(const fs::path& path) {
  if (path.extension() == ".json") return read_json(path);
  const Bytes bytes = map_file(path);
  if (bytes.size() > kLargestDump) fail("it is too large");
  int64_t budget = pickle::kMaxValues;
  return to_json(pickle::Document(bytes).root(), 0, budget);
}

struct Operation {
  /// A part of the names that backends give it, in lower case and without underscores.
  const char* part;
  const char* op;
  /// The side whose tensors all ranks agree on: "input" or "output".
  const char* side = nullptr;
};

/// Those that contain another's name come first.
constexpr std::array<Operation, 11> kOperations = {{{"barrier", "barrier"},
                                                    {"reducescatter", "reduce_scatter", "output"},
                                                    {"allreduce", "all_reduce", "input"},
                                                    {"allgather", "all_gather", "input"},
                                                    {"alltoall", "all_to_all"},
                                                    {"broadcast", "broadcast", "input"},
                                                    {"reduce", "reduce", "input"},
                                                    {"gather", "gather"},
                                                    {"scatter", "scatter"},
                                                    {"send", "send", "input"},
                                                    {"recv", "recv", "output"}}};

std::string dtype_name(const std::string& scalar_type) {
  static const std::map<std::string, std::string> names = {
      {"Float", "float32"}, {"Double", "float64"}, {"Half", "float16"}, {"Long", "int64"},
      {"Int", "int32"},     {"Short", "int16"},    {"Char", "int8"},    {"Byte", "uint8"}};
  const auto found = names.find(scalar_type);
  return found == names.end() ? lower_case(scalar_type) : found->second;
}

/// `name` is as in "nccl:_all_gather_base" or "nccl:send 0->1".
Arguments arguments_in(const json& record, const std::string& name) {
  std::string plain = lower_case(name);
  std::erase(plain, '_');
  const auto known = std::ranges::find_if(
      kOperations, [&](const Operation& one) { return plain.find(one.part) != plain.npos; });
  if (known == kOperations.end()) return {.op = name.substr(name.find(':') + 1)};
  TensorMetas tensors;
  if (known->side != nullptr) {
    const json& sizes = record.at(fmt::format("{}_sizes", known->side));
    const json& dtypes = record.at(fmt::format("{}_dtypes", known->side));
    for (size_t i = 0; i < sizes.size(); ++i) {
      tensors.push_back({dtype_name(dtypes.at(i)), counts_of(sizes.at(i), "a shape")});
      double elements = 1;
      for (const int64_t size : tensors.back().shape)
        elements *= std::max(1.0, static_cast<double>(size));
      if (elements > 1e18) fail("a shape is impossible");
    }
  }
  return arguments_of(known->op, tensors);
}

/// Those outside torch and the standard library, as the tracer would write them.
std::string frames_in(const json& record) {
  static const std::regex hidden(R"(-packages/torch/|^<|/lib/python3\.\d+/(?!\w+-packages/))");
  std::string frames;
  bool via_torch = false;
  for (const json& frame : record.value("frames", json::array())) {
    const std::string file = frame.at("filename").get<std::string>().substr(0, 4096);
    const std::string function = frame.at("name");
    if (std::regex_search(file, hidden)) {
      via_torch = via_torch || function == "_engine_run_backward";
    } else {
      frames += fmt::format("{}:{} in {}{}\n", file, frame.at("line").get<int>(), function,
                            std::exchange(via_torch, false) ? kViaTorch : "");
    }
  }
  return frames;
}

template <typename T>
uint32_t intern(std::map<T, uint32_t>& ids, std::vector<T>& table, T value) {
  const auto [found, is_new] = ids.emplace(value, table.size());
  if (is_new) table.push_back(std::move(value));
  return found->second;
}

class Collector {
 public:
  void add(int rank, const json& dump) {
    std::map<std::string, std::vector<int>> members;
    for (const json groups = dump.value("pg_config", json::object());
         const auto& [name, group] : groups.items()) {
      for (const int member : json::parse(group.at("ranks").get<std::string>())) {
        if (member < 0 || member >= kMostRanks) fail("a group's members are impossible");
        members[name].push_back(member);
        grow_to(member + 1);
      }
    }
    RankLog log = read(rank, dump.value("entries", json::array()), members);
    grow_to(rank + 1);
    logs_.ranks[rank] = std::move(log);
  }

  Logs finish(std::vector<std::string> notes) && {
    std::vector<int> missing;
    for (int rank = 0; rank < std::ssize(logs_.ranks); ++rank) {
      if (logs_.ranks[rank].state == RankState::Unknown) missing.push_back(rank);
    }
    if (!missing.empty()) notes.push_back(fmt::format("No dump of {}.", describe_ranks(missing)));
    if (infer_members()) {
      notes.emplace_back(
          "These dumps do not list the members of groups, so a rank that made no call on one is "
          "not missed there.");
    }
    notes.emplace_back(
        "A flight-recorder dump has no reduce ops, roots or splits, no messages on Gloo or once "
        "its buffer is full, and no word of how a rank ended. A trace has them all.");
    logs_.notes = std::move(notes);
    return std::move(logs_);
  }

  void grow_to(size_t ranks) { logs_.ranks.resize(std::max(ranks, logs_.ranks.size())); }

 private:
  RankLog read(int rank, const json& records, std::map<std::string, std::vector<int>>& members) {
    RankLog log{.state = RankState::Dumped};
    if (!records.empty() && records.at(0).at("record_id") != 0)
      log.whole_since = records.at(0).at("time_created_ns");
    std::map<std::tuple<uint32_t, Direction, int>, uint64_t> sequences;
    std::map<uint32_t, size_t> last_on_gloo;
    // Where each batch of messages begins. An entry "coalesced" ends it, and has its state.
    std::map<std::pair<uint32_t, int64_t>, size_t> batches;
    for (const json& record : records) {
      const std::string name = record.at("profiling_name");
      const json& group = record.at("process_group");
      const auto& listed = members[group.at(0)];
      if (!listed.empty() && std::ranges::count(listed, rank) == 0)
        fail("rank {} is not in its own group", rank);
      const bool is_gloo = name.starts_with("gloo:");
      const bool has_ended =
          is_gloo ? record.at("retired") == true : record.at("state") == "completed";
      Entry entry{.kind = RecordKind::Entry,
                  .status = has_ended ? Status::Done : Status::Promised,
                  .group = intern(group_ids_, logs_.groups,
                                  process_group_info(group.at(0).get<std::string>(),
                                                     group.at(1).get<std::string>(), listed)),
                  .arguments = intern(argument_ids_, logs_.arguments, arguments_in(record, name)),
                  .frames = intern(frame_ids_, logs_.frames, frames_in(record)),
                  .sequence = record.at("collective_seq_id"),
                  .time = record.at("time_created_ns")};
      const std::pair batch(entry.group, record.value("p2p_seq_id", int64_t{0}));
      if (name.ends_with(":coalesced")) {
        const auto first = batches.find(batch);
        for (size_t i = first == batches.end() ? SIZE_MAX : first->second; i < log.entries.size();
             ++i) {
          Entry& message = log.entries[i];
          if (message.group != entry.group || message.direction == Direction::Collective) continue;
          message.status = entry.status;
          message.async = 1;
        }
        batches.erase(batch);
        continue;
      }
      if (record.value("is_p2p", false)) {
        // Messages are numbered by peer from the start, which a full buffer has lost.
        if (log.whole_since != 0 || !address(entry, name, listed)) continue;
        entry.sequence = ++sequences[{entry.group, entry.direction, entry.peer}];
        batches.emplace(batch, log.entries.size());
      } else if (std::exchange(sequences[{entry.group, entry.direction, 0}], entry.sequence) ==
                 entry.sequence) {
        continue;  // a further part of a coalesced collective
      }
      if (is_gloo) last_on_gloo[entry.group] = log.entries.size();
      log.entries.push_back(entry);
    }
    // Gloo retires a call that timed out as it does one that ended well.
    for (const auto& [group, index] : last_on_gloo) {
      Entry& last = log.entries[index];
      if (last.status == Status::Done) last.status = Status::Started;
    }
    return log;
  }

  /// Reads "send 0->1" or "recv 1<-0", whose ranks count within the group.
  static bool address(Entry& entry, const std::string& name, const std::vector<int>& members) {
    static const std::regex arrow(R"((send|recv) \d{1,7}(?:->|<-)(\d{1,7})$)");
    std::smatch match;
    if (!std::regex_search(name, match, arrow) || std::stoul(match[2]) >= members.size())
      return false;
    entry.direction = match[1] == "send" ? Direction::Send : Direction::Receive;
    entry.peer = members[std::stoul(match[2])];
    return true;
  }

  /// Gloo lists no members. Returns whether those of a group other than the world were inferred.
  bool infer_members() {
    std::vector<std::set<int>> callers(logs_.groups.size());
    for (int rank = 0; rank < std::ssize(logs_.ranks); ++rank) {
      for (const Entry& entry : logs_.ranks[rank].entries) callers[entry.group].insert(rank);
    }
    bool has_inferred = false;
    for (size_t id = 0; id < logs_.groups.size(); ++id) {
      auto& [name, members] = logs_.groups[id];
      if (!members.empty()) continue;
      for (int rank = 0; rank < std::ssize(logs_.ranks); ++rank) {
        const bool may_belong = name == "world" || logs_.ranks[rank].state == RankState::Unknown;
        if (may_belong || callers[id].contains(rank)) members.push_back(rank);
      }
      has_inferred = has_inferred || name != "world";
    }
    return has_inferred;
  }

  Logs logs_;
  std::map<GroupInfo, uint32_t> group_ids_;
  std::map<Arguments, uint32_t> argument_ids_;
  std::map<std::string, uint32_t> frame_ids_;
};

}  // namespace

std::optional<Logs> read_flight_recorder(const fs::path& folder) {
  const std::regex numbered(R"((?:^|\D)(\d{1,6})(?:\.json|\.pkl|\.pickle)?$)");
  Collector collector;
  std::map<int, std::string> names;
  std::vector<std::string> notes;
  // By what stands before the rank in a file's name.
  std::set<std::string> read;
  std::multimap<std::string, int> damaged;
  for (const std::string& name : names_in(folder)) {
    std::smatch match;
    if (!std::regex_search(name, match, numbered) || !fs::is_regular_file(folder / name)) continue;
    const int rank = std::stoi(match[1]);
    const std::string prefix = name.substr(0, match.position(1));
    try {
      const json dump = load(folder / name);
      if (!dump.contains("version") || !dump.contains("pg_config")) continue;
      collector.add(rank, dump);
      read.insert(prefix);
    } catch (const std::exception& error) {
      damaged.emplace(prefix, rank);
      notes.push_back(fmt::format("{} is damaged, or is not a dump: {}", printable(name),
                                  printable(error.what())));
      continue;
    }
    if (const auto [other, is_first] = names.emplace(rank, name); !is_first) {
      fail("{} and {} are both dumps of rank {}: remove one", printable(other->second),
           printable(name), rank);
    }
  }
  if (names.empty() && !notes.empty())
    fail("{} holds no readable trace. {}", printable(folder.string()), notes[0]);
  if (names.empty()) return std::nullopt;
  for (const auto& [prefix, rank] : damaged) {
    if (read.contains(prefix)) collector.grow_to(rank + 1);
  }
  return std::move(collector).finish(std::move(notes));
}

}  // namespace rankwise::collective_log
