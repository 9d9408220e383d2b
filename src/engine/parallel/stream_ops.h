#pragma once

#include "engine/parallel/microbatch.h"

namespace rankwise {

/// The sum of `term` over the ranks that split the stream's features. Each goes on with its own
/// features, so each has a term of the gradient, and backward sums too.
at::Tensor sum_over_features(const at::Tensor& term, Rank& rank);

/// Where each of this rank's stream rows stands in its sequence, or in its packed document.
at::Tensor stream_positions(const MicrobatchState& state);

}  // namespace rankwise
