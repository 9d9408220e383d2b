#pragma once

#include "common/files/mapped_file.h"
#include "common/weights/contents.h"

namespace rankwise {

/// Reads a safetensors or `torch.save` file, which it tells apart by their first bytes.
Contents parse_weight_file(const Bytes& file);

}  // namespace rankwise
