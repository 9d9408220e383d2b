// Writes the serial engine's activations and gradients for one batch, for comparison with
// transformers. usage: serial_dump MODEL TOKENS SEQ_LEN BATCH DTYPE OUT
#include "common/weights/safetensors.h"
#include "engine/tensors/tensor_view.h"
#include "engine/train/engine_core.h"
#include "engine/train/workload.h"

namespace rankwise {
namespace {

void dump(const Settings& settings) {
  const Workload workload = open_workload(settings);
  launch(1, {}, [&](World& world) {
    Engine engine(world, workload.language_model.model, settings.engine_options({}));
    Probe probe;
    engine.core().run(workload.corpus.training_batch(0, settings.batch), true, &probe);
    std::map<std::string, TensorView> tensors{{"logits", view_of(probe.activations.back().values)}};
    for (const LocalParameter& parameter : engine.parameters()) {
      tensors[workload.language_model.name_in_file(parameter.name)] = view_of(parameter.gradient);
    }
    std::vector<TensorEntry> entries;
    entries.reserve(tensors.size());
    for (const auto& [name, view] : tensors) entries.push_back({name, view.dtype, view.shape});
    SafetensorsWriter writer(settings.out, entries);
    for (const auto& [name, view] : tensors) writer.write(name, view);
    writer.finish(Durability::Cached);
    return std::string();
  });
}

}  // namespace
}  // namespace rankwise

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv, argv + argc);
  rankwise::dump({.model = words.at(1),
                  .data = words.at(2),
                  .seq_len = std::stoi(words.at(3)),
                  .batch = std::stoi(words.at(4)),
                  .no_shuffle = true,
                  .dtype = words.at(5),
                  .out = words.at(6)});
}
