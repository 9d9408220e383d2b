#include "rankwise/engine.h"

#include "common/base/fail.h"
#include "common/base/text.h"
#include "engine/train/engine_core.h"

namespace rankwise {

Engine::Engine(World& world, const Model& model, const EngineOptions& options) {
  check_options(model, options, world.device().type());
  core_ = std::make_unique<EngineCore>(*this, world, model, options);
}

Engine::~Engine() = default;

void Engine::zero_grad() { core_->zero_grad(); }
double Engine::forward_backward(const Batch& batch) { return core_->run(batch, true); }
double Engine::evaluate(const Batch& batch) { return core_->run(batch, false); }
int64_t Engine::steps() const { return core_->steps; }

StepResult Engine::step() { return core_->apply(core_->finish_gradients()); }

std::vector<LocalParameter> Engine::parameters() const {
  std::vector<LocalParameter> locals;
  const int me = core_->rank.index();
  for (const ParameterPtr& p : core_->parameters) {
    locals.push_back({p->name, p->gradient_placement().shard(p->shape, me),
                      p->shards_gradient() ? p->own_value(me) : p->value.detach(),
                      p->kept_gradient});
  }
  return locals;
}

Group Engine::group(const std::string& kind) {
  std::vector<std::string> kinds;
  for (const auto& [name, axes] : core_->rank.mesh().group_kinds()) {
    if (name == kind) return core_->rank.group(axes);
    kinds.push_back(name);
  }
  fail("the layout {} has no group '{}'. It has: {}.", core_->options.layout.text(),
       printable(kind), fmt::join(kinds, ", "));
}

void Engine::save(const std::filesystem::path& run_folder, int keep) {
  core_->save(run_folder, keep, nullptr);
}
void Engine::load(const std::filesystem::path& folder) { core_->load(open_checkpoint(folder)); }

}  // namespace rankwise
