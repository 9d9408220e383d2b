#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checker/check/run_log.h"
#include "common/sharding/sharded_tensor.h"

namespace rankwise::check {

/// What `--ignore`, `--rename` and `--place` ask for.
struct AlignmentRules {
  std::vector<std::string> ignore;
  std::vector<std::string> rename;
  std::vector<std::string> place;

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(AlignmentRules, ignore, rename, place)
};

/// The boxes of one of the reference's tensors that lie in a tensor of one rank.
struct Location {
  /// That tensor as the run began.
  const Entry* local = nullptr;
  std::vector<Box> boxes;
  /// Whether only other ranks step with their optimizer's state for it.
  bool has_idle_state = false;
};

/// One of the reference's weights or buffers; of a parallel reference, what one rank holds of it.
struct WholeTensor {
  Role role = Role::Weight;
  /// As the reference began.
  const Entry* start = nullptr;
  /// Empty unless they cover it.
  std::vector<Location> locations;
  /// The ranks that have a copy too, and neither use nor change it.
  std::vector<int> idle_ranks;
  /// Whether only its shape, or its order among equals, suggested them.
  bool is_guess = false;
  /// Whether it starts constant, and was cut by a guess that only its gradient can bear out.
  bool is_cut_blindly = false;
  /// Whether its replicas agree only once the next forward pass has gathered it.
  bool is_gathered_late = false;
  /// Whether it is a buffer that no step changes and that differs between ranks, as an offset does.
  bool is_per_rank = false;

  const std::string& name() const { return start->name; }
  int rank() const { return start->rank; }
  const Shape& shape() const { return start->tensor().shape; }
  /// Whether its locations hold every element.
  bool is_covered() const;
  /// The shape before a DTensor was sharded.
  Shape unsharded_shape() const;
  /// The parts of `shard`, which is one of that shape, that lie in this tensor.
  std::vector<Box> boxes_of(const Shard& shard) const;
};

/// Where each piece of the reference's state lies in the candidate. Nothing else knows of sharding.
struct StateMap {
  /// The candidate's values of `whole`, its gradient, or a `slot` of its optimizer's state. Without
  /// pieces if no rank has them.
  ShardedTensor read(const WholeTensor& whole, Role role, int step,
                     const std::string& slot = "") const;
  /// The entries that `read` joins.
  Entries entries(const WholeTensor& whole, Role role, int step,
                  const std::string& slot = "") const;
  /// Whether `read` would find any.
  bool has(const WholeTensor& whole, Role role, int step) const;
  /// The sketches of a `slot` of the optimizer's state that lies as the weight does.
  std::vector<std::pair<const Location*, const Entry*>> slots(const WholeTensor& whole, int step,
                                                              const std::string& slot) const;
  /// Whether any rank's values after `step` are not those before it.
  bool changes(const WholeTensor& whole, int step) const;
  const WholeTensor* find(int reference_rank, const std::string& name) const;

  const RunLog* candidate = nullptr;
  /// In the reference's order.
  std::vector<WholeTensor> tensors;
  std::map<std::pair<int, std::string>, size_t> index_by_name;
  /// The candidate's tensors that are part of none.
  Entries unplaced;
};

/// Places the candidate's tensors: as declared, by names if those account for all, else by values.
StateMap align(const RunLog& candidate, const RunLog& reference, const AlignmentRules& rules);

/// With zeros for the elements that `own`, an entry of the reference, has no values for.
ShardedTensor within_span(ShardedTensor tensor, const Entry& own);

/// The values that `entry` would hold at `location`, were they cut from `whole`.
TensorView cut_as(const Entry& entry, const Location& location, const TensorView& whole);

}  // namespace rankwise::check
