#include <algorithm>

#include "checker/align/locate.h"
#include "checker/diff/recording/weights.h"
#include "checker/judge/allowance.h"
#include "checker/judge/diagnose.h"
#include "common/numeric/compare.h"
#include "common/numeric/convert.h"

namespace rankwise::recording {
namespace {

int depth_of(const Entry& entry) { return entry.optimizer ? entry.optimizer->depth : -1; }

/// Whether each replica fills a part of it that the others leave at zero.
bool is_held_in_slices(const ShardedTensor& tensor) {
  if (tensor.pieces.size() < 2) return false;
  for (const Piece& piece : tensor.pieces) {
    if (piece.values.shape != tensor.shape || piece.term != 0) return false;
    if (&piece != tensor.pieces.data() && identical(piece.values, tensor.pieces[0].values))
      return false;
  }
  std::vector<bool> is_taken(element_count(tensor.shape));
  for (const Piece& piece : tensor.pieces) {
    if (norm_of(piece.values) == 0) return false;
    for (size_t at = 0; const double value : to_doubles(piece.values)) {
      if (value != 0 && is_taken[at]) return false;
      is_taken[at] = is_taken[at] || value != 0;
      ++at;
    }
  }
  return true;
}

}  // namespace

bool Assembly::is_zero() const {
  return std::ranges::all_of(tensor.pieces, [](const Piece& piece) {
    const Comparison itself = compare(piece.values, piece.values);
    return itself.reference_norm() == 0 && itself.reference_nonfinite == 0;
  });
}

Assembly assemble(const Run& candidate, const Weight& weight, Role role, int step,
                  const std::string& slot, bool deepest) {
  std::vector<std::pair<const Holding*, const Entry*>> found;
  int depth = -1;
  for (const Holding& holding : weight.holdings) {
    const Entry& initial = *holding.initial;
    if (const Entry* entry = candidate.find(role, step, initial.rank, initial.name, slot)) {
      found.emplace_back(&holding, entry);
      depth = std::max(depth, depth_of(*entry));
    }
  }
  Assembly assembly{.tensor = {weight.reference->shape, weight.reference->dtype}};
  for (const auto& [holding, entry] : found) {
    if (deepest && depth_of(*entry) < depth) continue;
    Shard shard = holding->shard;
    const std::optional<Shard>& of_weight = holding->initial->shard;
    const bool is_placed_otherwise =
        entry->shard && (!of_weight || entry->shard->ranges != of_weight->ranges);
    if (is_placed_otherwise && entry->shard->whole == shard.whole) {
      shard = *entry->shard;
    } else if (entry->shape != holding->initial->shape) {
      assembly.is_misshapen = true;
      continue;
    }
    shard.term = entry->shard ? entry->shard->term : 0;
    add_unpadded(assembly.tensor, entry->rank, shard, candidate.values(*entry));
    assembly.entries.push_back(entry);
  }
  if (role == Role::State && is_held_in_slices(assembly.tensor))
    assembly.tensor = sum_of_replicas(assembly.tensor);
  return assembly;
}

}  // namespace rankwise::recording
