#pragma once

#include <string>
#include <string_view>

#include "common/files/mapped_file.h"
#include "common/weights/contents.h"

namespace rankwise {

/// Whether `bytes` start as a zip archive or as a pickle does.
bool looks_like_torch_save(std::string_view bytes);

/// Reads what `torch.save` wrote, as a zip archive or in the format before torch 1.6. The saved
/// object is called `root`, which starts the name of everything within it.
Contents parse_torch_save(const Bytes& file, const std::string& root = "");

}  // namespace rankwise
