#include "engine/parallel/builder.h"

#include <algorithm>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "engine/layout/partition.h"
#include "engine/layout/rules.h"

namespace rankwise {

ParameterPtr Builder::declare(const std::string& name, const Shape& shape,
                              std::vector<Split> splits, const Side& side, Init init) {
  std::erase_if(splits, [](const Split& split) { return split.axis.size == 1; });
  for (Split& split : splits) split.halves = mesh_->same_bits;
  ParameterPtr& parameter = by_name_[name];
  if (parameter) {
    if (std::ranges::count(used_, parameter) == 0) used_.push_back(parameter);
    if (parameter->shape == shape && parameter->placement.splits == splits) return parameter;
    fail(
        "{} is declared as {} and again as {}, or split in two ways. Layers of one name share "
        "their weight: rename one, or make them agree.",
        printable(name), parameter->shape, shape);
  }
  // Ranks that see different tokens through the same shard each get a term of its gradient. With
  // same bits, they meet within the layer.
  std::vector<Axis> unreduced = mesh_->same_bits ? std::vector<Axis>() : side.tokens;
  std::erase_if(unreduced, [&](Axis axis) {
    return axis.size == 1 || std::ranges::count(splits, axis, &Split::axis) > 0;
  });
  const Axis zero = shape.empty() ? Axis{} : in_expert_ ? mesh_->expert_zero : mesh_->zero;
  parameter = std::make_shared<Parameter>(
      Parameter{.name = name,
                .shape = shape,
                .placement = {std::move(splits)},
                .unreduced = std::move(unreduced),
                .replicas = in_expert_ ? mesh_->expert_data : mesh_->replicas,
                .zero = zero,
                .stages = {mesh_->pipeline.coordinate(rank_)},
                .init = std::move(init),
                .zero_stage = zero.size > 1 ? mesh_->layout.zero : 0});
  used_.push_back(parameter);
  parameters_.push_back(parameter);
  return parameter;
}

ParameterPtr Builder::declare_on_stream(const std::string& name, const Shape& shape, Init init) {
  const Split features{mesh_->stream.features, static_cast<int>(shape.size()) - 1};
  return declare(name, shape, {features}, mesh_->stream, std::move(init));
}

void Builder::as_expert(const std::function<void()>& declare_all) {
  in_expert_ = true;
  declare_all();
  in_expert_ = false;
}

std::vector<Chunk> Builder::build(const Model& model) {
  check_layout(mesh_->layout, model);
  const int count = static_cast<int>(model.layers.size());
  const auto parts = partition_layers(count, mesh_->layout, model.costs);
  std::vector<Chunk> chunks;
  const auto add = [&](const LayerFactory& make) {
    Layer layer = make(*this);
    chunks.back().push_back({std::move(layer), std::exchange(used_, {})});
  };
  for (const Range& part : parts[mesh_->pipeline.coordinate(rank_)]) {
    chunks.emplace_back();
    if (part.begin == 0 && model.stem) add(model.stem);
    for (int64_t i = part.begin; i < part.end; ++i) add(model.layers[i]);
    if (part.end == count && model.head) add(model.head);
  }
  return chunks;
}

Chunk fused(const Chunk& chunk) {
  StageLayer all{[chunk](Tensors tensors, const Microbatch& microbatch) {
    for (const StageLayer& layer : chunk) tensors = layer.run(tensors, microbatch);
    return tensors;
  }};
  for (const StageLayer& layer : chunk) {
    all.parameters.insert(all.parameters.end(), layer.parameters.begin(), layer.parameters.end());
  }
  return {all};
}

Capacity capacity_of(const Model& model, bool same_bits) {
  return {static_cast<int>(model.layers.size()), model.heads, model.experts, same_bits};
}

Mesh mesh_of(const Layout& layout, const Model& model, bool same_bits) {
  return Mesh(layout, same_bits ? std::optional(feature_leaves(model.heads)) : std::nullopt);
}

void check_same_bits(const Layout& layout, const Model& model) {
  if (model.experts > 0) {
    fail(
        "same-bits cannot serve a model with experts, whose sums follow the routing. Leave it "
        "out.");
  }
  check_layout(layout, capacity_of(model, true));
  const Mesh serial = mesh_of({}, model, true);
  std::map<std::string, int> uses;
  for (const auto chunks = Builder(serial, 0, 0).build(model);
       const StageLayer& layer : chunks[0]) {
    for (const ParameterPtr& parameter : layer.parameters) {
      if (++uses[parameter->name] <= 2) continue;
      fail(
          "same-bits lets two layers share a weight, and more share {}. Untie it, or leave that "
          "out.",
          printable(parameter->name));
    }
  }
}

void check_layout(const Layout& layout, const Model& model) {
  if (!model.loss) fail("the model has no loss. Set Model::loss.");
  check_layout(layout, capacity_of(model));
  check_costs(model.costs, static_cast<int>(model.layers.size()));
}

std::vector<ParameterPtr> whole_parameters(const Model& model) {
  const Mesh serial(Layout{});
  Builder builder(serial, 0, 0);
  builder.build(model);
  return builder.parameters();
}

}  // namespace rankwise
