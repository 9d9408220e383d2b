#pragma once

#include <deque>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "checker/align/name_rules.h"
#include "checker/recording/recording.h"

namespace rankwise::recording {

/// Whether only an optimizer holds it, as a master weight. Each rank numbers those by itself.
inline bool is_loose(const Entry* entry) { return entry->name.starts_with("parameter#"); }

using Entries = std::vector<const Entry*>;

/// A recording, indexed for comparing.
class Run : public Recording {
 public:
  explicit Run(std::filesystem::path folder, NameRules renames = {});
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  /// Rank by rank, each in execution order.
  const Entries& all(Role role, int step) const;
  /// Those of one name on one rank.
  const Entries& all(Role role, int step, int rank, const std::string& name) const;
  /// The last of them, which overrides the others; null if there is none.
  const Entry* find(Role role, int step, int rank, const std::string& name,
                    const std::string& slot = "") const;

  /// A weight's or a module's name, renamed, and without what wrappers add.
  std::string bare(const std::string& name) const;

 private:
  /// Where several optimizers step a weight, the gradients of all but the last get slots, from 1.
  void number_earlier_turns(Entries& entries);

  NameRules renames_;
  std::deque<Entry> earlier_turns_;
  std::map<std::pair<Role, int>, Entries> by_step_;
  std::map<std::tuple<Role, int, int, std::string>, Entries> by_name_;
};

/// In order, each once.
std::vector<int> ranks_of(const Entries& entries);

/// "a.b" for "a.b.c", and "" for "a".
std::string parent_of(const std::string& name);
/// "c" for "a.b.c".
std::string leaf_of(const std::string& name);
std::string child_of(const std::string& parent, const std::string& leaf);
/// Whether `name` is `module` or lies inside it. Everything lies inside "".
bool is_within(const std::string& name, const std::string& module);

/// Whether one of `ours` comes of random numbers that none of the reference's entries does.
bool drew_others(const Entries& ours, const Entries& theirs);

}  // namespace rankwise::recording
