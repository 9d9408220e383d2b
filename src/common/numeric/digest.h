#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "common/numeric/view.h"

namespace rankwise {

/// Visits a tensor's bytes in row-major order, whatever its strides.
void for_each_run(const TensorView& values,
                  const std::function<void(int64_t offset, std::string_view bytes)>& visit);

/// 32 hexadecimal digits: XXH3 of its dtype, shape and bytes.
std::string digest_of(const TensorView& values);

}  // namespace rankwise
