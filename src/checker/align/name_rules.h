#pragma once

#include <memory>
#include <string>
#include <vector>

namespace rankwise {

/// What `--ignore GLOB` and `--rename REGEX=TEXT` ask for.
class NameRules {
 public:
  NameRules() = default;
  /// Throws on a rule that is not well formed.
  NameRules(std::vector<std::string> ignore, const std::vector<std::string>& rename);

  bool ignores(const std::string& name) const;
  /// After each rule in turn. TEXT refers to a group as \1 or $1.
  std::string renamed(std::string name) const;

  /// A note for each rule that none of `names` is touched by.
  std::vector<std::string> idle_rules(const std::vector<std::string>& names) const;

 private:
  struct Rename;
  std::vector<std::string> ignore_;
  std::vector<std::shared_ptr<const Rename>> rename_;
};

}  // namespace rankwise
