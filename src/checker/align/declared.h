#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checker/align/name_rules.h"
#include "common/base/shape.h"
#include "rankwise/placement.h"

namespace rankwise {

/// The placements that `--place GLOB=DIM[,blocks=B][,ranks=N][,stride=S]` declares.
class Declarations {
 public:
  explicit Declarations(const std::vector<std::string>& rules);

  /// Whether a rule speaks of the weight `name`.
  bool mention(const std::string& name) const;
  /// The shard of `whole` that `rank`'s weight of shape `local` is declared to be. Nothing if no
  /// rule speaks of it, or the first does not fit the two shapes.
  std::optional<Shard> shard(const std::string& name, int rank, const Shape& local,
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

}  // namespace rankwise
