#include "engine/train/export.h"

#include "common/sharding/shares.h"
#include "common/weights/safetensors.h"
#include "engine/data/tokenizer.h"
#include "engine/kernels/precision.h"
#include "engine/tensors/tensor_view.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

void write_description(const Workload& workload, at::ScalarType dtype, const fs::path& folder) {
  nlohmann::json config = workload.language_model.config;
  config.erase("torch_dtype");
  config["dtype"] = dtype == at::kDouble ? "float64" : "float32";
  write_file(folder / "config.json", config.dump(2) + "\n");
  if (!workload.folder) return;
  const auto carry = [&](const char* name) {
    if (fs::exists(*workload.folder / name)) fs::copy_file(*workload.folder / name, folder / name);
  };
  carry("generation_config.json");
  std::ranges::for_each(kTokenizerFiles, carry);
}

}  // namespace

void export_model(EngineCore& engine, const Workload& workload, const fs::path& folder) {
  Rank& rank = engine.rank;
  std::vector<LocalTensor> locals;
  for (const OptimizerSlot& slot : engine.optimizer.slots()) {
    const Parameter& parameter = *slot.parameter;
    if (!parameter.state_is_led_by(rank.index(), rank.mesh())) continue;
    locals.push_back({parameter.name, parameter.state_placement(), rank.index(), slot.master});
  }
  if (rank.index() != 0) return collect(rank.everyone(), rank.device(), locals, {}, {});

  const at::ScalarType dtype = wide_type(engine.options.dtype);
  std::vector<TensorRequest> wanted;
  std::vector<TensorEntry> entries;
  for (const ParameterPtr& parameter : whole_parameters(engine.model)) {
    wanted.push_back({parameter->name, parameter->shape});
    entries.push_back(
        {workload.language_model.name_in_file(parameter->name), dtype_of(dtype), parameter->shape});
  }
  const fs::path staging = folder.string() + ".partial";
  fs::remove_all(staging);
  fs::create_directories(staging);
  SafetensorsWriter writer(staging / "model.safetensors", entries, {{"format", "pt"}});
  collect(rank.everyone(), rank.device(), locals, wanted,
          [&](size_t index, const ShardedTensor& tensor) {
            const auto whole = at::empty(tensor.shape, dtype);
            read_shard(wanted[index].name, tensor, whole_shard(tensor.shape), whole);
            writer.write(entries[index].name, view_of(whole));
          });
  writer.finish();
  write_description(workload, dtype, staging);
  fs::remove_all(folder);
  fs::rename(staging, folder);
}

}  // namespace rankwise
