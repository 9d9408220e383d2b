#pragma once

#include <map>
#include <optional>
#include <vector>

#include "checker/check/comparison.h"

namespace rankwise::check {

/// What the reference draws may start with any values in the run, but in the same pattern: with the
/// same elements set, as a copy of the same tensors, and of no others.
class DrawnTensors {
 public:
  explicit DrawnTensors(RunComparison& runs) : runs_(runs) {}

  /// Holds `theirs`, the run's start of `whole`, to that pattern among the tensors so far.
  std::optional<Judgement> find_fault(const Subject& subject, const WholeTensor& whole,
                                      const ShardedTensor& theirs);

 private:
  struct Drawn {
    const Subject& subject;
    const WholeTensor& whole;
    const ShardedTensor& theirs;
    TensorView values;
  };

  std::optional<Judgement> find_undrawn(const Drawn& drawn) const;
  std::optional<Judgement> find_overwritten(const Drawn& drawn) const;
  std::optional<Judgement> find_equal_shards(const Drawn& drawn) const;
  std::optional<Judgement> find_lost_copy(const Drawn& drawn);
  std::optional<Judgement> find_false_copy(const Drawn& drawn);
  bool starts_as(const Drawn& drawn, const WholeTensor& other) const;

  RunComparison& runs_;
  /// The first with each digest, on each rank of the reference.
  std::map<std::pair<int, std::string>, const WholeTensor*> originals_;
  /// By the run's first few values.
  std::map<std::string, std::vector<const WholeTensor*>> lookalikes_;
};

}  // namespace rankwise::check
