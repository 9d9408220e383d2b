#pragma once

#include <string>
#include <vector>

#include "checker/trace/call.h"

// From the tensors of a call to what its ranks must agree on.
namespace rankwise::collective_log {

struct TensorMeta {
  /// As torch names it: "float32".
  std::string dtype;
  Shape shape;
};
using TensorMetas = std::vector<TensorMeta>;

/// The arguments of `op` with the type and shapes of `tensors`.
Arguments arguments_of(std::string op, const TensorMetas& tensors = {});
/// The same, for a list with a tensor for each rank.
Arguments arguments_by_rank(std::string op, const TensorMetas& tensors);
/// The arguments of an all-to-all.
Arguments exchange_arguments(const TensorMetas& inputs, const TensorMetas& outputs);

/// The name of a value of `c10d::ReduceOp::RedOpType`.
const char* reduce_op_name(int64_t op);

}  // namespace rankwise::collective_log
