#pragma once

#include "formats/contents.h"
#include "formats/mapped_file.h"

namespace rankwise {

/// Reads a safetensors or `torch.save` file, which it tells apart by their first bytes.
Contents parse_weight_file(const Bytes& file);

}  // namespace rankwise
