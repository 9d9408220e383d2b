#pragma once

#include "common/numeric/view.h"

namespace rankwise::check {

/// A few hundred signed sums of a tensor's elements (a count sketch). The L2 distance between two
/// sketches is that between their tensors, give or take 5%, so a calibration run stores no more.
TensorView sketch_of(const TensorView& values);
int64_t sketch_size(int64_t elements);

}  // namespace rankwise::check
