#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "checker/explain/lanes.h"

// What the order of two ranks' collectives on one group gives away. Calls are alike if they have
// the same frames and arguments: roots count, so taking turns to broadcast is not a swap.

namespace rankwise::collective_log {

/// Tells calls apart by their arguments and their innermost `depth` frames alone. Ranks may reach
/// the same lines through different branches, or different lines through the same helper.
class Sites {
 public:
  Sites(const Logs& logs, size_t depth);

  uint32_t site(CallRef call) const { return sites_[call->frames]; }
  uint64_t identity(CallRef call) const { return uint64_t{site(call)} << 32 | call->arguments; }

 private:
  std::vector<uint32_t> sites_;
};

/// How far `swap_length` looks.
constexpr size_t kLongestSwap = 1024;

/// The length of the shortest run from call number `sequence` on in which both ranks make the same
/// calls, though they begin with different ones.
std::optional<size_t> swap_length(const Sites& sites, const Lane& a, const Lane& b,
                                  uint64_t sequence);

/// What came next in earlier rounds of a loop, at the point where `lane` now makes call `sequence`.
struct Precedent {
  /// It was `other`.
  bool made_other = false;
  /// And the present call came soon after.
  bool made_own_later = false;
};
Precedent precedent_for(const Lane& lane, uint64_t sequence, CallRef other);

/// Whether `skipper` has made fewer calls, and from number `sequence` on is a few ahead of `other`.
bool runs_ahead(const Lane& skipper, const Lane& other, uint64_t sequence);

/// For each position, whether the order of posting contradicts its number. Receives from any rank
/// are numbered as they are waited for, so which message these got is not known.
std::vector<bool> out_of_turn(const Lane& lane);

/// The call of `other` that `skipper` left out, if all its later calls are the other's next ones.
std::optional<CallRef> skipped_call(const Lane& skipper, const Lane& other);

}  // namespace rankwise::collective_log
