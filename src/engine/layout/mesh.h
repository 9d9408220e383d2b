#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "rankwise/layout.h"
#include "rankwise/placement.h"

namespace rankwise {

/// How one kind of activation, a matrix of tokens by features, lies on the tensor group.
struct Side {
  /// Each splits what the one before left.
  std::vector<Axis> tokens;
  Axis features;
  /// Along this a matmul gathers the activation before, or sums it after.
  Axis exchange;
  /// Whether a rank may hold part of a sequence.
  bool cuts_sequences = false;
  /// With same bits, a rank's leaves of the tree in which these features are summed.
  std::optional<int64_t> leaves;

  bool splits_tokens_along(Axis axis) const;
};

/// The axes of a layout. Rank = ((data * cp + context) * pp + stage) * tp + tensor.
struct Mesh {
  /// Throws if the layout cannot work. With `feature_leaves`, every sum keeps to a tree that is the
  /// same in all layouts: that of inner features has so many leaves, and that of tokens one for
  /// each example. A rank or a microbatch owns a subtree.
  explicit Mesh(const Layout& wanted, std::optional<int> feature_leaves = {});

  Layout layout;
  bool same_bits;
  Axis world, data, context, pipeline, tensor, model;
  /// `data` and `context` together: the ranks that take other tokens through the same weights.
  Axis replicas;
  /// `replicas` again: the ranks that share out the experts, and those that hold the same ones.
  Axis expert, expert_data;
  /// The ranks that share out the optimizer state of a dense weight, and of an expert's.
  Axis zero, expert_zero;

  /// What deals out a batch's examples, outermost first: `data`, and the microbatches, which lie
  /// beyond the ranks.
  std::vector<Axis> examples;

  /// `tensor` again, as its grid. Unused axes have size 1.
  std::vector<Axis> grid;
  /// The activations between blocks, and those within attention, an MLP or the head.
  Side stream, inner;
  /// In 2D and 2.5D, the grid's rows and columns, over which matrices multiply by SUMMA.
  Axis summa_row, summa_column;
  /// In 3D, the axis along which a matmul gathers its weight.
  Axis weight;

  bool uses_summa() const { return summa_row.size > 1; }
  /// Whether all ranks of a tensor group hold the same stream.
  bool stream_is_replicated() const;

  /// Every kind of group that the layout has, with the axes that span it, innermost first.
  std::vector<std::pair<std::string, std::vector<Axis>>> group_kinds() const;
  /// The groups that `axes` span, by first rank, each in local-rank order.
  std::vector<std::vector<int>> groups(const std::vector<Axis>& axes) const;
  std::string name_of(const std::vector<Axis>& axes) const;
};

/// The group that `axes` span around `rank`, in local-rank order.
std::vector<int> members_along(const std::vector<Axis>& axes, int rank);

}  // namespace rankwise
