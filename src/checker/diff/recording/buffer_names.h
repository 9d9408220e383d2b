#pragma once

#include <map>
#include <string>

#include "checker/diff/recording/pairing.h"

namespace rankwise::recording {

/// The first entries of the buffers that the candidate has by `step`, under the reference's names.
/// Those that cannot be named, or that lie idle on their rank, are listed as unchecked.
std::map<std::string, Entries> copies_by_name(const Pairing& pairing, int step);

}  // namespace rankwise::recording
