#pragma once

#include <optional>
#include <string>

#include "checker/check/data_plan.h"
#include "checker/check/free_settings.h"
#include "checker/check/state_map.h"
#include "checker/judge/buffer_forms.h"

namespace rankwise::check {

/// All that the reference takes from the candidate as it runs, in the reference's own shapes.
class Guide {
 public:
  /// `probe` is the reference, run as it is.
  Guide(const std::filesystem::path& candidate, const std::filesystem::path& probe,
        const AlignmentRules& rules, const DataChoice& choice = {});

  const RunLog candidate;
  const RunLog probe;
  const StateMap map;
  const DataPlan data;

  struct Scaled {
    TensorView values;
    /// What clipping then multiplied it by.
    double scale = 1;
  };

  /// A weight or buffer after `step`, unless that step left it alone, or each rank has its own.
  std::optional<TensorView> state(const WholeTensor& whole, int step) const;
  /// Whether the candidate holds the reference's `own` buffer in another form, as a tally on each
  /// rank. The reference then keeps its own, so that a program that depends on the form differs.
  bool keeps_own(const WholeTensor& whole, int step, const TensorView& own) const;
  BufferHistory history(const WholeTensor& whole, int step) const;
  /// Whether the ranks of a late window begin with different values of a buffer that goes on
  /// changing. Its `state` is then their sum, and the first step shows whether it is a tally.
  bool begins_as_tally(const WholeTensor& whole) const;
  /// Whether the runs take a step in as many passes, as a buffer may count those.
  bool has_as_many_passes(int step) const;
  /// As it was before the first checked step.
  std::optional<TensorView> optimizer_state(const WholeTensor& whole, const std::string& slot,
                                            const Shape& shape) const;
  /// A sketch of the reference's `values` of a slot for each of `StateMap::slots`, cut as that is.
  std::vector<std::vector<double>> sketch_pieces(const WholeTensor& whole, int step,
                                                 const std::string& slot,
                                                 const TensorView& values) const;
  std::optional<Scaled> gradient(const WholeTensor& whole, int step) const;
  Freedom freedom(const std::string& setting) const;
  /// The optimizer's settings for a weight that depend on the world size, as schedules do.
  nlohmann::json settings(const WholeTensor& whole, int step, size_t turns_back) const;
  /// Those, and the others that are near the reference's `own`. Whether rounding explains these is
  /// judged apart, so that the update need not allow for it.
  nlohmann::json settings_to_take(const WholeTensor& whole, int step,
                                  const nlohmann::json& own) const;
  /// Whether the runs may differ in what depends on the number of data-parallel ranks.
  bool has_other_global_batch() const;
  /// Whether a rule that scales something with the global batch could give this factor.
  bool may_scale_by(double factor) const;

  /// Whether the ranks' gradients still differ, and are reduced in the update or after it. The
  /// gradient is then taken to be their mean.
  bool is_reduced_late(const WholeTensor& whole, int step) const;
  /// Under SGD, each rank then gathers its own momentum, and their mean is what moves the weight.
  bool has_own_momentum(const WholeTensor& whole, int step) const;
  ShardedTensor pieces(const WholeTensor& whole, Role role, int step,
                       const std::string& slot = "") const;
  /// The candidate's pieces, joined. Nothing if no rank has them.
  std::optional<TensorView> joined(const WholeTensor& whole, Role role, int step,
                                   const std::string& slot = "") const;
  /// The values of an entry of the following reference. Where they are near the candidate's, it
  /// holds only what they exceed those by, in bf16, or nothing if they are the same.
  TensorView values(const RunLog& reference, const Entry& own) const;

 private:
  mutable std::map<std::string, Freedom> freedoms_;
  mutable std::map<int, bool> keeps_weights_alike_;
};

}  // namespace rankwise::check
