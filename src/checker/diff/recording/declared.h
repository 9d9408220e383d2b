#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checker/diff/name_rules.h"
#include "checker/recording/recording.h"

namespace rankwise::recording {

/// The placements that `--place GLOB=DIM[,blocks=B][,ranks=N][,stride=S]` declares.
class Declarations {
 public:
  explicit Declarations(const std::vector<std::string>& rules);

  /// The shard of `whole` that `weight`, called `name`, is declared to be: by a rule, or else by
  /// the run. Nothing if that does not fit the two shapes.
  std::optional<Shard> shard(const Entry& weight, const std::string& name,
                             const Shape& whole) const;

 private:
  struct Rule {
    NameRules glob;
    int dim = 0;
    int blocks = 1;
    /// 0 for as many as the shapes imply.
    int ranks = 0;
    int stride = 1;
  };
  std::vector<Rule> rules_;
};

}  // namespace rankwise::recording
