#pragma once

#include <string_view>

#include "common/files/mapped_file.h"
#include "common/numeric/view.h"

namespace rankwise {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

struct NpyIntegers {
  TensorView values;
  bool big_endian = false;
};

/// Reads NumPy's .npy format, and refuses an array that is not of integers.
NpyIntegers parse_npy_integers(const Bytes& file);

}  // namespace rankwise
