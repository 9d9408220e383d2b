#pragma once

#include "checker/diff/recording/pairing.h"
#include "common/sharding/sharded_tensor.h"

// A buffer is recorded when it is first seen, and then only in the steps that change it.
namespace rankwise::recording {

/// The first entry of each buffer on each rank.
Entries first_buffers(const Run& run);

/// The values that `first` has after `step`; null before it was seen.
const Entry* at_step(const Run& run, const Entry* first, int step);

/// The trained weight that `copy` is named after on its rank, and that rank's part of it, or nulls.
std::pair<const Weight*, const Holding*> original_of(const Pairing& pairing, const Entry& copy);

/// The candidate's copies that have `shape` after `step`, as one tensor.
ShardedTensor joined(const Pairing& pairing, const Entries& firsts, const Shape& shape, int step);

/// One rank may keep a moving average for all. These are the copies in an untrained model that
/// another rank's has left behind by `step`.
Entries stale_copies(const Pairing& pairing, const Entries& firsts, int step);

/// Whether a copy's rank computes with the values that it has after `step`.
bool is_in_use(const Run& run, const Entry* first, int step);

}  // namespace rankwise::recording
