#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#include "engine/layout/mesh.h"

namespace rankwise {

/// How a parameter starts if nobody supplies its value.
struct Init {
  double constant = 0;
  /// If positive, normal values in place of the constant.
  double std = 0;
  /// If defined, these values.
  at::Tensor values;
};

/// One rank's part of a weight, and all that is needed to train, save and check it.
struct Parameter {
  std::string name;
  Shape shape;
  /// On the tensor grid.
  Placement placement;
  /// The grid axes along which backward leaves one term of the gradient.
  std::vector<Axis> unreduced;
  /// The data ranks that hold it, and those among them that share out its optimizer state.
  Axis replicas, zero;
  /// The pipeline stages that hold it: several, if it is tied across them.
  std::vector<int> stages;
  Init init;
  bool trainable = true;
  /// ZeRO's stage for this parameter: 0 if `zero` is one rank.
  int zero_stage = 0;

  /// What layers read, in the working dtype, and what they add to, in the wide one. Where ZeRO
  /// shards them, they are empty but for the passes of those layers.
  at::Tensor value, gradient;
  /// What this rank keeps of them all along: the same tensors, or its rows. The second is part of
  /// a bucket.
  at::Tensor kept_value, kept_gradient;

  bool shards_value() const { return zero_stage >= 3; }
  bool shards_gradient() const { return zero_stage >= 2; }

  /// Of the part that `rank` computes with, before ZeRO shards it.
  Shape local_shape(int rank) const { return placement.shard(shape, rank).local_shape(); }

  /// Where master weights and moments lie: each rank's rows, dealt out again along `zero`.
  Placement state_placement() const;
  Placement value_placement() const { return shards_value() ? state_placement() : placement; }
  Placement gradient_placement() const { return shards_gradient() ? state_placement() : placement; }
  /// The data ranks that keep the same part of the gradient.
  Axis gradient_replicas() const {
    return shards_gradient() ? Axis{replicas.size / zero.size, replicas.stride * zero.size}
                             : replicas;
  }
  /// Views of the rows that `rank` updates.
  at::Tensor own_value(int rank) const;
  at::Tensor own_gradient(int rank) const;
  /// Of the ranks of one data replica that hold this shard, whether `rank` is the first.
  bool is_led_by(int rank, const Mesh& mesh) const;
  /// Of all ranks that hold this shard of the optimizer's state, whether `rank` is the first.
  bool state_is_led_by(int rank, const Mesh& mesh) const {
    return replicas.coordinate(rank) < zero.size && is_led_by(rank, mesh);
  }
};

using ParameterPtr = std::shared_ptr<Parameter>;

}  // namespace rankwise
