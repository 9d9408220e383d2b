#pragma once

#include <span>
#include <string>
#include <vector>

#include "common/files/mapped_file.h"
#include "common/weights/contents.h"
#include "common/weights/pickle.h"

// The flat partitions of DeepSpeed's ZeRO optimizers.
namespace rankwise {

struct NamedShape {
  std::string name;
  Shape shape;
};

/// The entries of a dict such as `frozen_param_shapes`, in order. Errors name `file`.
std::vector<NamedShape> named_shapes(const pickle::Value& dict, const std::string& file);

/// How many ranks share the optimizer of which `file` is one rank's part.
int zero_partition_count(const Bytes& file);

/// Joins the `*_optim_states.pt` of all those ranks, which count from `first_rank`, into the master
/// weights and the optimizer's state. `groups` are the weights of each flat buffer.
void add_zero_state(Contents& contents, const std::vector<std::vector<NamedShape>>& groups,
                    std::span<const Bytes> files, int first_rank);

/// A weight of which each rank holds an equal, padded part, as in stage 3.
LazyTensor join_zero3_parts(const NamedShape& weight, const std::vector<TensorView>& parts,
                            const std::string& folder);

}  // namespace rankwise
