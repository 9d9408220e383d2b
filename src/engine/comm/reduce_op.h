#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "common/base/fail.h"
#include "rankwise/group.h"

namespace rankwise {

inline c10d::ReduceOp reduce_op_of(Reduction reduction) {
  if (reduction == Reduction::Sum) return c10d::ReduceOp::SUM;
  return reduction == Reduction::Max ? c10d::ReduceOp::MAX : c10d::ReduceOp::MIN;
}

inline Reduction reduction_of(const c10d::ReduceOp& op) {
  for (const Reduction reduction : {Reduction::Sum, Reduction::Max, Reduction::Min}) {
    if (reduce_op_of(reduction).op_ == op.op_) return reduction;
  }
  fail("this backend reduces only by sum, max and min");
}

}  // namespace rankwise
