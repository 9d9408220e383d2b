#pragma once

#include <string>

#include "common/weights/contents.h"

// Master weights that an optimizer saves by position. Each is its weight before rounding, and that
// tells whose it is.
namespace rankwise {

/// Registers the entries `masters`GROUP.INDEX, or `masters`GROUP if that is flat, with their state
/// in the torch optimizer whose entries start with `optimizer`.
void find_unnamed_masters(Contents& contents, const std::string& masters,
                          const std::string& optimizer, int rank);

/// Makes the entries of `buffer` in `contents` read as zeros in its padding.
void blank_padding(Contents& contents, const UnnamedMaster& buffer);

/// Gives each weight that is found exactly once its master, and the optimizer's state its name.
/// Buffers that hold anything else stay, in `entries` and in `unnamed_masters`.
Contents with_named_masters(Contents contents);

}  // namespace rankwise
