#include "support/tiny_models.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

namespace rankwise {

LanguageModel tiny_model(const std::string& type, int layers) {
  return language_model({{{"model_type", type},
                          {"num_hidden_layers", layers},
                          {"hidden_size", 24},
                          {"num_attention_heads", type == "gpt2" ? 6 : 12},
                          {"num_key_value_heads", 6},
                          {"intermediate_size", 22},
                          {"vocab_size", 31},
                          {"max_position_embeddings", 16},
                          {"num_local_experts", 4},
                          {"attention_dropout", 0.1},
                          {"initializer_range", 0.2}},
                         "a tiny config"});
}

Batches random_batches(int64_t vocabulary, int64_t sequences, int64_t length) {
  return [=](int64_t step) {
    const auto generator = at::detail::createCPUGenerator(step);
    const auto draw = [&](int64_t below) {
      return at::randint(below, {sequences, length}, generator, at::kLong);
    };
    const auto labels = draw(vocabulary).masked_fill(draw(5) == 0, -100);
    return Batch{{{"tokens", draw(vocabulary)}, {"labels", labels}},
                 length,
                 (labels >= 0).sum().item<double>()};
  };
}

Report verify_under(const std::string& layout, const LanguageModel& model, VerifyOptions options) {
  options.engine.layout = Layout::parse(layout);
  return verify(model.model, random_batches(model.vocabulary), options);
}

void on_engines(const Model& model, const EngineOptions& options,
                const std::function<void(Engine&, World&)>& body) {
  launch(options.layout.ranks(), {}, [&](World& world) {
    Engine engine(world, model, options);
    body(engine, world);
    return std::string();
  });
}

}  // namespace rankwise
