#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/module.h>

#include <mutex>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "engine/parallel/builder.h"
#include "rankwise/layers.h"

namespace rankwise {
namespace {

/// Modules draw from torch's one global generator, so rank threads take turns to seed it.
std::shared_ptr<torch::nn::Module> make_seeded(
    uint64_t seed, const std::function<std::shared_ptr<torch::nn::Module>()>& make) {
  static std::mutex turn;
  const std::scoped_lock lock(turn);
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const auto state = generator.get_state();
  generator.set_current_seed(seed);
  auto module = make();
  generator.set_state(state);
  return module;
}

}  // namespace

void adopt(Builder& builder, const std::string& name,
           const std::function<std::shared_ptr<torch::nn::Module>()>& make) {
  const Mesh& mesh = builder.mesh();
  if (mesh.same_bits) {
    fail(
        "{} is an ordinary module, whose sums same-bits cannot order. Use the layers of "
        "rankwise/layers.h, or leave same-bits out.",
        printable(name));
  }
  const auto module = make_seeded(builder.random_key(name).bits(0), make);
  auto tensors = module->named_parameters().pairs();
  for (const auto& buffer : module->named_buffers()) tensors.push_back(buffer.pair());

  std::set<const void*> seen;
  for (const auto& [key, tensor] : tensors) {
    if (!seen.insert(tensor.unsafeGetTensorImpl()).second) continue;  // tied within the module
    const std::string full_name = name.empty() ? key : name + "." + key;
    if (mesh.stream.features.size > 1) {
      fail(
          "{} belongs to an ordinary module, which needs whole rows, and {} splits them. Use "
          "mode=1d, or the layers of rankwise/layers.h.",
          printable(full_name), mesh.layout.text());
    }
    const auto parameter = builder.declare(full_name, tensor.sizes().vec(), {}, mesh.stream,
                                           {.values = tensor.detach()});
    if (parameter->value.defined()) {
      fail("two modules are named {}. Give each its own name.", printable(name));
    }
    parameter->trainable = tensor.requires_grad();
    parameter->value = tensor;
    if (!parameter->trainable) {
      parameter->zero = {};
      parameter->zero_stage = 0;
    }
  }
}

}  // namespace rankwise
