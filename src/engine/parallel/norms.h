#pragma once

#include <string>

#include "rankwise/layers.h"

namespace rankwise {

/// RMSNorm over each head of an inner activation, with one weight for all heads.
Operation head_norm(Builder& builder, const std::string& name, int64_t head_dim, double eps);

}  // namespace rankwise
