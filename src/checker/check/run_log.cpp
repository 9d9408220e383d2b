#include "checker/check/run_log.h"

#include <algorithm>
#include <array>
#include <fstream>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/json_file.h"

namespace rankwise::check {
namespace {

// In the order of the enumerators.
constexpr std::array<std::string_view, 16> kRoles = {
    "weight", "buffer",      "master",     "misplaced", "gathered", "state",
    "sketch", "accumulated", "unclipped",  "gradient",  "source",   "input",
    "draw",   "update_draw", "activation", "fact"};

}  // namespace

Role role_named(const std::string& word) {
  const auto* const found = std::ranges::find(kRoles, word);
  if (found == kRoles.end()) fail("a run's log has the unknown role '{}'", printable(word));
  return static_cast<Role>(found - kRoles.begin());
}

size_t Entry::turns() const {
  const auto earlier = fields.find("earlier_optimizers");
  return earlier == fields.end() ? 1 : 1 + earlier->size();
}

const nlohmann::json& Entry::optimizer(size_t turns_back) const {
  return turns_back == 0 ? fields.at("optimizer")
                         : fields.at("earlier_optimizers").at(turns() - 1 - turns_back);
}

Shape Entry::shape() const {
  if (fields.contains("flat")) return fields["flat"].at("whole");
  return fields.contains("shape") ? fields["shape"].get<Shape>() : tensor().shape;
}

std::vector<Region> Entry::regions() const {
  if (!fields.contains("flat")) return {Region::whole(shape())};
  const int64_t begin = fields["flat"].at("begin");
  return regions_of(shape(), begin, begin + element_count(fields.value("shape", tensor().shape)));
}

std::optional<Shard> Entry::shard() const {
  const auto found = fields.find("shard");
  if (found == fields.end()) return std::nullopt;
  Shard shard{.whole = found->at("whole"), .term = found->at("term")};
  for (const auto& along : found->at("ranges")) {
    auto& ranges = shard.ranges.emplace_back();
    for (const auto& range : along) ranges.push_back({range.at(0), range.at(1)});
  }
  return shard;
}

std::filesystem::path rank_file(const std::filesystem::path& run, int rank,
                                std::string_view extension) {
  return run / fmt::format("rank-{}.{}", rank, extension);
}

RunLog::RunLog(const std::filesystem::path& folder) : store_(folder.parent_path() / "tensors") {
  for (int rank = 0; rank == 0 || rank < header().at("world"); ++rank) {
    const auto file = rank_file(folder, rank, "jsonl");
    if (!std::filesystem::exists(file)) {
      fail(
          "rank {} was not recorded. Every rank must run on this host, call a torch.nn.Module with "
          "gradients on, update some weights itself, and keep the PYTHONPATH that it is given",
          rank);
    }
    read_rank(file, rank);
  }
}

void RunLog::read_rank(const std::filesystem::path& file, int rank) {
  const std::string what = printable(file.string());
  std::ifstream lines(file);
  std::string line;
  std::getline(lines, line);
  const auto& header = headers_.emplace_back(parse_json(line, what));
  if (header.value("version", 0) != kRunLogVersion) {
    fail("rank {} ran another version of Rankwise: install this one for its Python too", rank);
  }
  int& last_step = last_steps_.emplace_back(header.at("first_step").get<int>() - 1);
  // A rank that was ended may leave half a line.
  while (std::getline(lines, line) && !lines.eof()) {
    nlohmann::json fields = parse_json(line, what);
    if (fields.contains("finished")) {
      last_step = fields["finished"];
      continue;
    }
    const Role role = role_named(fields.at("role"));
    Entry entry{rank, fields.at("step"), fields.at("name"), fields.at("tensors")};
    fields.erase("tensors");
    entry.fields = std::move(fields);
    auto& alike = entries_[{role, entry.step}];
    by_name_[{role, entry.step, rank, entry.name}] = alike.size();
    alike.push_back(std::move(entry));
  }
}

int RunLog::last_step() const { return std::ranges::min(last_steps_); }

Entries RunLog::all(Role role, int step) const {
  Entries found;
  if (const auto alike = entries_.find({role, step}); alike != entries_.end()) {
    for (const Entry& entry : alike->second) found.push_back(&entry);
  }
  return found;
}

Entries RunLog::of_rank(Role role, int step, int rank) const {
  Entries found = all(role, step);
  std::erase_if(found, [&](const Entry* entry) { return entry->rank != rank; });
  return found;
}

const Entry* RunLog::find(Role role, int step, int rank, const std::string& name) const {
  const auto found = by_name_.find({role, step, rank, name});
  return found == by_name_.end() ? nullptr : &entries_.at({role, step})[found->second];
}

Entries RunLog::facts(const std::string& name) const {
  Entries found;
  for (auto at = entries_.lower_bound({Role::Fact, 0}); at != entries_.end(); ++at) {
    for (const Entry& entry : at->second) {
      if (entry.name == name) found.push_back(&entry);
    }
  }
  return found;
}

}  // namespace rankwise::check
