#pragma once

#include <vector>

#include "checker/check/guide.h"

// Tensors that are free to differ between the runs, but are neither rows nor state, and so are not
// followed.
namespace rankwise::check {

std::vector<Doubt> doubts_about_strays(const Guide& guide, int step);

/// It may be read in forward, or mask only some gradients, so it takes two proofs.
std::vector<Doubt> doubt_kept_tensor(const std::string& text);

/// For one that the reference makes otherwise. It may steer only some gradients, so none lifts it.
Doubt doubt_shared_draw(const std::string& line);

}  // namespace rankwise::check
