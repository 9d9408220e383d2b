#include "engine/parallel/microbatch.h"

#include <ATen/ATen.h>

#include <ranges>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/sharding/shares.h"
#include "engine/parallel/shard_ops.h"

namespace rankwise {
namespace {

Placement by_examples(const Mesh& mesh, const Side& side, int64_t rows) {
  Placement placement;
  for (const Axis axis : mesh.examples) {
    placement.splits.push_back({.axis = axis, .unit = rows, .halves = mesh.same_bits});
  }
  if (side.cuts_sequences) return placement;
  for (const Axis axis : side.tokens) placement.splits.push_back({axis, 0, rows});
  return placement;
}

Shard rows_at(const MicrobatchState& state, const Side& side, int position) {
  return state.placement(side).shard({state.whole_rows(), 0}, position);
}

}  // namespace

Placement MicrobatchState::placement(const Side& side) const {
  Placement placement = by_examples(mesh(), side, batch.rows_per_example);
  auto& splits = placement.splits;
  if (mesh().context.size > 1) {
    splits.push_back({.axis = mesh().context, .zigzag = batch.rows_per_example});
  }
  if (side.cuts_sequences) {
    for (const Axis axis : side.tokens) splits.push_back({axis});
  }
  if (side.features.size > 1) {
    splits.push_back({.axis = side.features, .dim = 1, .halves = mesh().same_bits});
  }
  return placement;
}

Placement MicrobatchState::example_placement(const Side& side, int64_t unit) const {
  Placement placement = by_examples(mesh(), side, 1);
  if (side.features.size > 1) placement.splits.push_back({side.features, 1, unit});
  return placement;
}

Range MicrobatchState::own_examples(const Side& side) const {
  const auto ranges = by_examples(mesh(), side, 1).shard({examples}, position()).ranges[0];
  return ranges.empty() ? Range{} : ranges.front();
}

int64_t MicrobatchState::row_count(const Side& side) const {
  return rows_at(*this, side, position()).local_shape()[0];
}

at::Tensor MicrobatchState::rows_on(const Side& side, const at::Tensor& rows) const {
  const int64_t first = own_examples().begin * batch.rows_per_example;
  const Shard mine = rows_at(*this, side, position());
  Tensors pieces;
  for (const Range& range : mine.ranges[0]) {
    pieces.push_back(rows.narrow(0, range.begin - first, range.size()));
  }
  if (pieces.empty()) return rows.narrow(0, 0, 0);
  return pieces.size() == 1 ? pieces[0] : at::cat(pieces);
}

RowCounts MicrobatchState::row_counts() const {
  const auto counts = [&](const Side& side) {
    Shape sizes;
    if (!side.splits_tokens_along(side.exchange)) return sizes;
    for (const int peer : side.exchange.members(position())) {
      sizes.push_back(rows_at(*this, side, peer).local_shape()[0]);
    }
    return sizes;
  };
  return {counts(mesh().stream), counts(mesh().inner), leaf_rows()};
}

Shape MicrobatchState::stream_shape(int64_t width) const {
  return placement(mesh().stream).shard({whole_rows(), width}, position()).local_shape();
}

at::Tensor MicrobatchState::packed_positions() const {
  const auto found = batch.tensors.find("positions");
  if (found == batch.tensors.end()) return {};
  const Range mine = own_examples(mesh().inner);
  return found->second.narrow(0, mine.begin, mine.size());
}

at::Tensor MicrobatchState::inner_positions() const {
  auto all = packed_positions();
  if (!all.defined()) all = at::arange(batch.rows_per_example).unsqueeze(0);
  const Axis context = mesh().context;
  const auto [early, late] =
      zigzag_pieces(all.size(1), context.size, context.coordinate(rank.index()));
  return at::cat({all.slice(1, early.begin, early.end), all.slice(1, late.begin, late.end)}, 1);
}

at::Tensor MicrobatchState::dropout_mask(const std::string& name, const Shape& whole,
                                         const Placement& placed, double probability) const {
  return random_mask(placed.shard(whole, position()), random.with(name), probability)
      .to(rank.device());
}

void MicrobatchState::begin_use(const ParameterPtr& parameter, const Side& side,
                                int64_t rows) const {
  if (std::ranges::count(parameters, parameter) == 0) {
    fail(
        "{} is used by a layer that did not declare it, and {} runs each layer by itself. Make the "
        "operation again, under the same name, in that layer's factory.",
        printable(parameter->name), mesh().layout.text());
  }
  if (!mesh().same_bits || !training || !at::GradMode::is_enabled()) return;
  if (rows != row_count(side)) {
    fail(
        "{} got {} rows where the microbatch has {} tokens, and same-bits sums its gradient "
        "example by example. Give it a row for each token, or leave same-bits out.",
        printable(parameter->name), rows, row_count(side));
  }
  if (std::ranges::count(used, parameter.get()) > 0) {
    fail(
        "one layer uses {} twice, and same-bits cannot order that sum. Make two layers of it, or "
        "leave same-bits out.",
        printable(parameter->name));
  }
  used.push_back(parameter.get());
}

void MicrobatchState::observe(const std::string& name, const Side& side,
                              const at::Tensor& activation) const {
  if (probe == nullptr) return;
  // A copy, since the next layer may work in place.
  probe->activations.push_back({name, placement(side), position(), activation.detach().clone()});
}

at::Tensor MicrobatchState::choose(const std::string& name, const Side& side,
                                   const at::Tensor& own) const {
  if (probe == nullptr) return own;
  probe->choices.push_back({name, placement(side), position(), own});
  const auto imposed = probe->imposed.find(name);
  return imposed == probe->imposed.end() ? own : imposed->second.to(own.device());
}

int64_t count_examples(const Batch& batch) {
  if (batch.tensors.empty()) fail("the batch has no tensors. Give it at least one.");
  if (batch.rows_per_example < 1) {
    fail("the batch has rows_per_example = {}. It must be at least 1.", batch.rows_per_example);
  }
  const auto& [first_name, first] = *batch.tensors.begin();
  for (const auto& [name, tensor] : batch.tensors) {
    if (tensor.dim() > 0 && tensor.size(0) == first.size(0)) continue;
    fail(
        "in the batch, {} has shape {} and {} has {}. Dimension 0 of each must count the examples.",
        printable(name), tensor.sizes().vec(), printable(first_name), first.sizes().vec());
  }
  return first.size(0);
}

int Microbatch::index() const { return state_->index; }
int Microbatch::chunk() const { return state_->chunk; }
bool Microbatch::training() const { return state_->training; }

at::Tensor Microbatch::input(const std::string& name) const {
  const auto& tensors = state_->batch.tensors;
  const auto found = tensors.find(name);
  if (found == tensors.end()) {
    fail("the batch has no tensor '{}'. It has: {}.", printable(name),
         fmt::join(std::views::keys(tensors), ", "));
  }
  const Range mine = state_->own_examples();
  const auto part = found->second.narrow(0, mine.begin, mine.size());
  return part.to(state_->rank.device(),
                 part.is_floating_point() ? state_->dtype : part.scalar_type());
}

at::Tensor Microbatch::local_input(const std::string& name) const {
  const Side& stream = state_->mesh().stream;
  auto whole = input(name);
  if (state_->batch.rows_per_example > 1) whole = whole.flatten(0, 1);
  auto mine = state_->rows_on(stream, whole);
  if (mine.dim() < 2) return mine;
  const Axis axis = stream.features;
  const Range features = share(mine.size(1), axis.size, axis.coordinate(state_->rank.index()));
  return mine.narrow(1, features.begin, features.size());
}

void Microbatch::record(const std::string& name, const at::Tensor& activation) const {
  if (state_->probe == nullptr) return;
  const Side& stream = state_->mesh().stream;
  // Anything else has no place in the global batch, so only its consequences can be checked.
  if (activation.dim() == 0 || activation.size(0) != state_->row_count(stream)) return;
  state_->observe(name, stream, activation);
}

}  // namespace rankwise
