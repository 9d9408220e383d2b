#include "engine/layout/mesh.h"

#include <algorithm>
#include <numeric>

#include "engine/layout/rules.h"

namespace rankwise {

bool Side::splits_tokens_along(Axis axis) const {
  return axis.size > 1 && std::ranges::count(tokens, axis) > 0;
}

Mesh::Mesh(const Layout& wanted, std::optional<int> feature_leaves)
    : layout(wanted), same_bits(feature_leaves.has_value()) {
  check_layout(layout);
  const int replica = layout.pp * layout.tp;
  world = {layout.ranks(), 1};
  data = {layout.dp, replica * layout.cp};
  context = {layout.cp, replica};
  replicas = {layout.dp * layout.cp, replica};
  pipeline = {layout.pp, layout.tp};
  tensor = {layout.tp, 1};
  model = {replica, 1};
  expert = {layout.ep, replica};
  expert_data = {replicas.size / layout.ep, replica * layout.ep};
  zero = {layout.zero_size(), replica};
  expert_zero = {std::gcd(zero.size, expert_data.size), expert_data.stride};
  const Axis microbatches{layout.microbatch_count(), world.size};
  examples = {data, microbatches};
  if (same_bits && layout.zero > 1) {
    // These sum each microbatch's gradients, so they must be neighbours in the tree.
    examples = {{data.size / zero.size, zero.stride * zero.size}, microbatches, zero};
  }

  const int q = grid_side(layout);
  if (layout.mode == TensorMode::OneD) {
    grid = {tensor};
    stream = {.exchange = tensor, .cuts_sequences = layout.sp};
    if (layout.sp) stream.tokens = {tensor};
    inner = {.features = tensor};
    if (same_bits) {
      stream.leaves = 1;
      inner.leaves = *feature_leaves / tensor.size;
    }
    return;
  }
  grid = {{q, 1}, {q, q}, {layout.tp / (q * q), q * q}};
  if (layout.mode == TensorMode::ThreeD) {
    const Axis input = grid[1];
    const Axis output = grid[2];
    weight = grid[0];
    stream = {.tokens = {weight, input}, .features = output, .exchange = input};
    inner = {.tokens = {weight, output}, .features = input, .exchange = output};
    return;
  }
  const Axis depth = grid[2];
  summa_row = grid[0];
  summa_column = grid[1];
  stream = {.tokens = {depth, summa_column}, .features = summa_row, .exchange = summa_column};
  inner = stream;
}

bool Mesh::stream_is_replicated() const { return tensor.size == 1 || stream.tokens.empty(); }

std::vector<std::pair<std::string, std::vector<Axis>>> Mesh::group_kinds() const {
  std::vector<std::pair<std::string, std::vector<Axis>>> kinds;
  const auto add = [&](const char* name, auto... axes) { kinds.push_back({name, {axes...}}); };
  add("data", data);
  add("pipeline", pipeline);
  add("tensor", tensor);
  add("model", model);
  if (layout.cp > 1) {
    add("context", context);
    add("data_x_context", replicas);
  }
  switch (layout.mode) {
    case TensorMode::OneD:
      add("1d", tensor);
      break;
    case TensorMode::TwoD:
      add("2d_row", grid[0]);
      add("2d_col", grid[1]);
      break;
    case TensorMode::TwoAndHalfD:
      add("2p5d_row", grid[0]);
      add("2p5d_col", grid[1]);
      add("2p5d_dep", grid[2]);
      add("2p5d_xz", grid[1], grid[2]);
      break;
    case TensorMode::ThreeD:
      add("3d_weight", grid[0]);
      add("3d_input", grid[1]);
      add("3d_output", grid[2]);
      add("3d_input_x_weight", grid[0], grid[1]);
      add("3d_output_x_weight", grid[0], grid[2]);
      break;
  }
  if (layout.ep > 1) {
    add("expert", expert);
    add("expert_data", expert_data);
  }
  if (layout.zero > 0) add("zero", zero);
  if (layout.zero > 1 && zero.size < replicas.size) {
    add("zero_replicas", Axis{replicas.size / zero.size, zero.stride * zero.size});
  }
  if (layout.zero > 0 && layout.ep > 1) add("expert_zero", expert_zero);
  return kinds;
}

std::vector<std::vector<int>> Mesh::groups(const std::vector<Axis>& axes) const {
  std::vector<std::vector<int>> found;
  for (int rank = 0; rank < world.size; ++rank) {
    if (std::ranges::any_of(axes, [&](Axis axis) { return axis.coordinate(rank) > 0; })) continue;
    found.push_back(members_along(axes, rank));
  }
  return found;
}

std::string Mesh::name_of(const std::vector<Axis>& axes) const {
  for (const auto& [name, spanning] : group_kinds()) {
    if (spanning == axes) return name;
  }
  return "world";
}

std::vector<int> members_along(const std::vector<Axis>& axes, int rank) {
  std::vector<int> members{rank};
  for (const Axis axis : axes) {
    std::vector<int> wider;
    for (const int peer : axis.members(rank)) {
      for (const int member : members) wider.push_back(member + peer - rank);
    }
    members = std::move(wider);
  }
  return members;
}

}  // namespace rankwise
