#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "rankwise/group.h"
#include "rankwise/placement.h"

// Every function here is collective and differentiable. Each rank computes the same loss from
// gathered results, and each local tensor then gets its part of that one loss's gradient.
namespace rankwise {

/// A tensor that lies on a group. The placement's axes run over the group's local ranks.
struct Sharded {
  at::Tensor local;
  Shape shape;
  Placement placement;
  Group group;
};

inline Placement by_rows(int ranks) { return {{{.axis = {ranks, 1}, .dim = 0}}}; }
inline Placement by_columns(int ranks) { return {{{.axis = {ranks, 1}, .dim = 1}}}; }
/// Rank r holds block (r / columns, r % columns).
inline Placement by_blocks(int rows, int columns) {
  return {{{.axis = {rows, columns}, .dim = 0}, {.axis = {columns, 1}, .dim = 1}}};
}

/// Takes this rank's part of `whole`, which is the same on all. `{}` replicates it.
Sharded distribute(const at::Tensor& whole, const Placement& placement, const Group& group);
Sharded redistribute(const Sharded& tensor, const Placement& placement);
/// The whole tensor, on every rank.
at::Tensor gather(const Sharded& tensor);

// Weights stay where they are. A result's last dimension is split as the weight's output is.

/// `input` times the transpose of `weight`, plus `bias`.
Sharded linear(const Sharded& input, const Sharded& weight,
               const std::optional<Sharded>& bias = std::nullopt);
/// `beta * bias + alpha * input * weight`
Sharded addmm(const Sharded& bias, const Sharded& input, const Sharded& weight, double beta = 1,
              double alpha = 1);
/// The rows of `weight` at `ids`, which are the same on all ranks.
Sharded embedding(const at::Tensor& ids, const Sharded& weight);

}  // namespace rankwise
