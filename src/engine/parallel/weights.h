#pragma once

#include <map>

#include "engine/parallel/builder.h"
#include "engine/parallel/rank.h"

namespace rankwise {

/// Makes the weights that ZeRO-3 shards whole, for as long as a layer needs them.
class Weights {
 public:
  Weights(Rank& rank, const std::vector<ParameterPtr>& parameters);

  /// Each `start_gather` is undone by one `release`. What is still whole is not gathered again.
  void start_gather(const StageLayer& layer);
  void wait_for(const StageLayer& layer);
  void release(const StageLayer& layer);

 private:
  struct Gathered {
    /// Autograd keeps views of it for backward. So it stays, and only its memory comes and goes.
    at::Tensor whole;
    int users = 0;
    Pending pending;
  };

  Rank& rank_;
  std::map<const Parameter*, Gathered> gathered_;
};

}  // namespace rankwise
