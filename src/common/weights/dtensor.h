#pragma once

#include <optional>
#include <string>

#include "common/weights/contents.h"
#include "common/weights/pickle.h"

namespace rankwise {

/// Where `local` lies in a DTensor of shape `whole`, by its pickled `DTensorSpec`. Nothing unless
/// every placement is a shard or a replica, and they give the rank the shape that it has.
std::optional<RankShard> locate_dtensor(const pickle::Value& spec, const Shape& whole,
                                        const TensorView& local);

}  // namespace rankwise
