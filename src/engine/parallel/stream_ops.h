#pragma once

#include "engine/parallel/microbatch.h"
#include "rankwise/layers.h"

namespace rankwise {

/// The sum of `term` over the ranks that split the stream's features. Each goes on with its own
/// features, so each has a term of the gradient, and backward sums too.
at::Tensor sum_over_features(const at::Tensor& term, Rank& rank);

/// Adds to each token of the stream a learned row for its position.
Operation position_embedding(Builder& builder, const std::string& name, int64_t positions,
                             int64_t width, double init_std);

}  // namespace rankwise
