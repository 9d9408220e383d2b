#include "checker/diff/recording/run.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <span>

#include "common/weights/names.h"

namespace rankwise::recording {
namespace {

template <typename Key>
const Entries& at_or_none(const std::map<Key, Entries>& index, const Key& key) {
  static const Entries kNone;
  const auto found = index.find(key);
  return found == index.end() ? kNone : found->second;
}

/// Not an optimizer inside another, nor one that evaluates its closure again and again.
bool ends_a_turn(const Entry* entry) {
  return entry->role == Role::Gradient && entry->optimizer && entry->optimizer->depth == 0 &&
         entry->optimizer->algorithm != "LBFGS";
}

}  // namespace

Run::Run(std::filesystem::path folder, NameRules renames)
    : Recording(std::move(folder)), renames_(std::move(renames)) {
  for (const Entry& entry : entries()) {
    by_step_[{entry.role, entry.step}].push_back(&entry);
    by_name_[{entry.role, entry.step, entry.rank, entry.name}].push_back(&entry);
  }
  for (auto& [key, entries] : by_name_) number_earlier_turns(entries);
}

void Run::number_earlier_turns(Entries& entries) {
  const auto turns = std::ranges::count_if(entries, ends_a_turn);
  for (int turn = 0; const Entry*& entry : entries) {
    if (!ends_a_turn(entry) || ++turn == turns) continue;
    Entry& earlier = earlier_turns_.emplace_back(*entry);
    earlier.slot = std::to_string(turn);
    std::ranges::replace(by_step_.at({entry->role, entry->step}), entry, &earlier);
    entry = &earlier;
  }
}

const Entries& Run::all(Role role, int step) const { return at_or_none(by_step_, {role, step}); }

const Entries& Run::all(Role role, int step, int rank, const std::string& name) const {
  return at_or_none(by_name_, {role, step, rank, name});
}

const Entry* Run::find(Role role, int step, int rank, const std::string& name,
                       const std::string& slot) const {
  const Entries& entries = all(role, step, rank, name);
  const auto found = std::find_if(entries.rbegin(), entries.rend(),
                                  [&](const Entry* entry) { return entry->slot == slot; });
  return found == entries.rend() ? nullptr : *found;
}

std::string Run::bare(const std::string& name) const {
  // A wrapper may be the last part of a module's name.
  return parent_of(without_wrappers(child_of(renames_.renamed(name), "_")));
}

std::vector<int> ranks_of(const Entries& entries) {
  std::set<int> ranks;
  for (const Entry* entry : entries) ranks.insert(entry->rank);
  return {ranks.begin(), ranks.end()};
}

std::string parent_of(const std::string& name) {
  const size_t dot = name.rfind('.');
  return dot == std::string::npos ? "" : name.substr(0, dot);
}

std::string leaf_of(const std::string& name) { return name.substr(name.rfind('.') + 1); }

std::string child_of(const std::string& parent, const std::string& leaf) {
  return parent.empty() ? leaf : parent + "." + leaf;
}

bool is_within(const std::string& name, const std::string& module) {
  return module.empty() ||
         (name.starts_with(module) && (name.size() == module.size() || name[module.size()] == '.'));
}

bool drew_others(const Entries& ours, const Entries& theirs) {
  return std::ranges::any_of(ours, [&](const Entry* it) {
    return !it->drawn.empty() && std::ranges::count(theirs, it->drawn, &Entry::drawn) == 0;
  });
}

}  // namespace rankwise::recording
