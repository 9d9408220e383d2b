#include <set>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "engine/tensors/tensor_view.h"
#include "engine/train/engine_core.h"

namespace rankwise {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LossScale, value, clean_steps, overflows)

namespace {

void check_nothing_is_left(const Checkpoint& checkpoint, const Model& model) {
  std::set<std::string> known;
  for (const ParameterPtr& parameter : whole_parameters(model)) known.insert(parameter->name);
  for (const std::string& name : checkpoint.names()) {
    if (known.contains(name) || name.starts_with("optimizer.")) continue;
    fail("{} holds {}, and this model has no such parameter. Use the model that it was saved from.",
         printable(checkpoint.folder().string()), printable(name));
  }
}

}  // namespace

void EngineCore::save(const std::filesystem::path& run_folder, int keep,
                      const nlohmann::json& extra) {
  const int me = rank.index();
  std::vector<LocalShard> shards;
  for (OptimizerSlot& slot : optimizer.slots()) {
    const Parameter& parameter = *slot.parameter;
    if (!parameter.state_is_led_by(me, rank.mesh())) continue;
    const Shard shard = parameter.state_placement().shard(parameter.shape, me);
    for (const auto& [name, tensor] : slot.tensors()) {
      shards.push_back({name, shard, view_of(tensor)});
    }
  }

  const Group& everyone = rank.everyone();
  const std::string staging = broadcast_text(
      everyone, me == 0 ? stage_checkpoint(run_folder, steps).string() : "", rank.device());
  const auto parts =
      gather_text(everyone, write_checkpoint_shards(staging, me, shards), rank.device());
  if (me == 0) {
    nlohmann::json state{{"steps", steps}, {"updates", updates}, {"run", extra}};
    if (options.dtype == at::kHalf) state["loss_scale"] = loss_scale;
    commit_checkpoint(staging, parts, state, keep);
  }
  everyone.barrier();
}

void EngineCore::load(const Checkpoint& checkpoint) {
  const std::string where = printable(checkpoint.folder().string());
  if (rank.index() == 0) check_nothing_is_left(checkpoint, model);
  for (OptimizerSlot& slot : optimizer.slots()) {
    const Parameter& parameter = *slot.parameter;
    const Shard shard = parameter.state_placement().shard(parameter.shape, rank.index());
    for (const auto& [name, tensor] : slot.tensors()) {
      if (!checkpoint.contains(name)) {
        fail("{} has no tensor {}. Use the model that it was saved from.", where, printable(name));
      }
      read_shard(fmt::format("{}: {}", where, name), checkpoint.tensor(name, shard), shard, tensor);
    }
  }
  optimizer.publish(gradients.buckets());

  try {
    const nlohmann::json& state = checkpoint.state();
    steps = state.at("steps");
    updates = state.at("updates");
    if (options.dtype == at::kHalf) loss_scale = state.value("loss_scale", loss_scale);
  } catch (const nlohmann::json::exception& error) {
    fail("{} does not hold an engine's state ({}). Resume from another checkpoint.", where,
         printable(error.what()));
  }
  batches = 0;
}

}  // namespace rankwise
