#pragma once

#include <optional>

#include "checker/check/doubt.h"
#include "checker/check/run_log.h"

namespace rankwise::check {

/// The doubt about a tensor of `sources`, one from each rank, whose values mean something only in
/// their own batch. Joined with the other ranks', they are wrong.
std::optional<Doubt> doubt_batch_relative(const RunLog& run, const Entries& sources);

}  // namespace rankwise::check
