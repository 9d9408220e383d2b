#pragma once

#include <map>
#include <string>
#include <vector>

#include "checker/diff/recording/weights.h"

namespace rankwise::recording {

/// The name that one rank has for each of the reference's modules that it runs.
using ModuleNames = std::map<std::string, std::string>;

/// For each rank. A module is the one that holds the same weights; one without weights is known by
/// its name within such a module.
std::vector<ModuleNames> align_modules(const Run& reference, const Run& candidate,
                                       const Alignment& alignment);

}  // namespace rankwise::recording
