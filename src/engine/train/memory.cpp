#include "engine/train/memory.h"

#include <unistd.h>

#include <map>
#include <ranges>

#include "common/base/fail.h"
#include "common/base/shape.h"
#include "common/base/text.h"
#include "common/launcher/job.h"
#include "engine/kernels/precision.h"
#include "engine/parallel/builder.h"

namespace rankwise {
namespace {

/// Parameters that lie alike, so that a deep model costs no more to count than a shallow one.
struct Alike {
  ParameterPtr example;
  int64_t count;
};

struct StageWeights {
  std::vector<Alike> kinds;
  /// The most elements of one layer that ZeRO-2 or 3 shards.
  int64_t largest_layer = 0;
};

StageWeights parameters_of(const Model& model, const Mesh& mesh, int rank) {
  Builder builder(mesh, rank, 0);
  int64_t largest_layer = 0;
  for (const auto chunks = builder.build(model);
       const StageLayer& layer : chunks | std::views::join) {
    int64_t elements = 0;
    for (const ParameterPtr& p : layer.parameters) {
      if (p->shards_gradient()) elements += element_count(p->local_shape(rank));
    }
    largest_layer = std::max(largest_layer, elements);
  }
  std::vector<Alike> kinds;
  for (const ParameterPtr& p : builder.parameters()) {
    const auto same = std::ranges::find_if(kinds, [&](const Alike& kind) {
      const Parameter& known = *kind.example;
      return known.shape == p->shape && known.placement == p->placement && known.zero == p->zero &&
             known.trainable == p->trainable;
    });
    if (same == kinds.end()) {
      kinds.push_back({p, 1});
    } else {
      ++same->count;
    }
  }
  return {kinds, largest_layer};
}

double total_bytes(const Model& model, const Layout& layout, at::ScalarType dtype) {
  double total = 0;
  for (const RankMemory& rank : memory_by_rank(model, layout, dtype)) {
    total += static_cast<double>(rank.parameters + rank.gradients + rank.optimizer);
  }
  return total;
}

}  // namespace

std::vector<RankMemory> memory_by_rank(const Model& model, const Layout& layout,
                                       at::ScalarType dtype) {
  const Mesh mesh(layout);
  const auto narrow = static_cast<int64_t>(c10::elementSize(dtype));
  const auto wide = static_cast<int64_t>(c10::elementSize(wide_type(dtype)));
  // Expert ranks hold other experts, but as many and of the same shapes.
  std::map<int, StageWeights> by_stage;
  std::vector<RankMemory> memory(mesh.world.size);
  for (int rank = 0; rank < mesh.world.size; ++rank) {
    const int stage = mesh.pipeline.coordinate(rank);
    if (!by_stage.contains(stage)) by_stage[stage] = parameters_of(model, mesh, rank);
    // Weights: one layer's and the next's. Gradients: its own, and the last one's, sent and
    // received.
    memory[rank].gathered =
        by_stage[stage].largest_layer * ((layout.zero == 3 ? 2 * narrow : 0) + 3 * wide);
    for (const auto& [p, count] : by_stage[stage].kinds) {
      const int64_t held = count * element_count(p->local_shape(rank));
      const int64_t updated =
          p->zero.size == 1
              ? held
              : count * element_count(p->state_placement().shard(p->shape, rank).local_shape());
      memory[rank].parameters += (p->shards_value() ? updated : held) * narrow;
      if (!p->trainable) continue;
      memory[rank].gradients += (p->shards_gradient() ? updated : held) * wide;
      memory[rank].optimizer += updated * wide * (narrow < wide ? 3 : 2);
    }
  }
  return memory;
}

void check_memory(const Model& model, const EngineOptions& options, const LaunchOptions& launch,
                  int serial_copies) {
  if (launch.device != c10::kCPU || current_job()) return;
  const double needed = total_bytes(model, options.layout, options.dtype) +
                        serial_copies * total_bytes(model, {}, options.dtype);
  const int64_t installed = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  if (needed <= static_cast<double>(installed)) return;
  fail(
      "under {}, weights, gradients and optimizer state alone take {}, and this machine has {}. "
      "Use fewer data replicas, zero=1 to 3, a smaller model or more hosts.",
      options.layout.text(), human_bytes(static_cast<int64_t>(std::min(needed, 9e18))),
      human_bytes(installed));
}

}  // namespace rankwise
