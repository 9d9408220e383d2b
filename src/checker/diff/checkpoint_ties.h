#pragma once

#include <optional>
#include <string_view>

#include "checker/diff/checkpoint_names.h"
#include "checker/diff/checkpoint_source.h"
#include "rankwise/report.h"

// Tied weights, which one checkpoint may store under both names and another under one.
namespace rankwise {

/// Pairs a name that only one side has with the other side's tensor that it is tied to.
void pair_tied_names(const CheckpointSource& reference, const CheckpointSource& candidate,
                     PairedNames& pairing);

/// A finding if the output head is not what the source's own config.json says.
std::optional<Finding> check_head_against_config(const CheckpointSource& source,
                                                 std::string_view side);

}  // namespace rankwise
