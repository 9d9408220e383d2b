#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "rankwise/group.h"

namespace rankwise {

/// Combines `sources` in halves, as in (a + b) + (c + d), and writes the result to every target.
/// All are contiguous tensors of one type, length and device; a target may also be a source.
struct Transfer {
  std::vector<at::Tensor> sources;
  std::vector<at::Tensor> targets;
  Reduction reduction = Reduction::Sum;

  /// Does elements [begin, end). 16-bit floats are summed in fp32 and rounded once.
  void run(int64_t begin, int64_t end) const;
};

}  // namespace rankwise
