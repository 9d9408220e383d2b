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
  ParameterPtr& parameter = by_name_[name];
  if (parameter) {
    if (parameter->shape == shape && parameter->placement.splits == splits) return parameter;
    fail(
        "{} is declared as {} and again as {}, or split in two ways. Layers of one name share "
        "their weight: rename one, or make them agree.",
        printable(name), parameter->shape, shape);
  }
  // Ranks that see different tokens through the same shard each get a term of its gradient.
  std::vector<Axis> unreduced = side.tokens;
  std::erase_if(unreduced, [&](Axis axis) {
    return axis.size == 1 || std::ranges::count(splits, axis, &Split::axis) > 0;
  });
  const Axis zero = in_expert_ ? mesh_->expert_zero : mesh_->zero;
  parameter = std::make_shared<Parameter>(
      Parameter{.name = name,
                .shape = shape,
                .placement = {std::move(splits)},
                .unreduced = std::move(unreduced),
                .replicas = in_expert_ ? mesh_->expert_data : mesh_->data,
                .zero = shape.empty() ? Axis{} : zero,
                .stages = {mesh_->pipeline.coordinate(rank_)},
                .init = std::move(init)});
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

std::vector<std::vector<Layer>> Builder::build(const Model& model) {
  check_layout(mesh_->layout, model);
  const int count = static_cast<int>(model.layers.size());
  const auto parts = partition_layers(count, mesh_->layout, model.costs);
  std::vector<std::vector<Layer>> chunks;
  for (const Range& part : parts[mesh_->pipeline.coordinate(rank_)]) {
    auto& layers = chunks.emplace_back();
    if (part.begin == 0 && model.stem) layers.push_back(model.stem(*this));
    for (int64_t i = part.begin; i < part.end; ++i) layers.push_back(model.layers[i](*this));
    if (part.end == count && model.head) layers.push_back(model.head(*this));
  }
  return chunks;
}

Capacity capacity_of(const Model& model) {
  return {static_cast<int>(model.layers.size()), model.heads, model.experts};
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
