#pragma once

#include <optional>

#include "rankwise/layout.h"

namespace rankwise {

/// What a model offers to be split. An absent count constrains nothing.
struct Capacity {
  std::optional<int> layers;
  /// Key-value heads, which are the attention heads unless queries are grouped.
  std::optional<int> heads;
  std::optional<int> experts;
  /// Whether the layout must give the serial run's bits.
  bool same_bits = false;
};

/// With same bits, the leaves of a sum over inner features: the most ranks that may split them.
int feature_leaves(std::optional<int> heads);

/// The side of the tensor grid: tp in 1D, its root in the other modes. 0 if tp makes no such grid.
int grid_side(const Layout& layout);

bool works(const Layout& layout, const Capacity& capacity = {});

/// Throws, with the broken rule and a nearby layout that works, unless `layout` does.
void check_layout(const Layout& layout, const Capacity& capacity = {});

}  // namespace rankwise
