#pragma once

#include <optional>
#include <string>

#include "common/weights/contents.h"
#include "common/weights/pickled_bytes.h"

namespace rankwise {

/// A NumPy array or scalar of numbers, as a pickle holds it.
struct NumpyArray {
  PickledBytes data;
  DType dtype = DType::Float32;
  Shape shape;
  bool complex = false;
  bool column_major = false;
  bool is_scalar = false;

  /// Nothing for any other value, such as an array of text or objects. Errors call it `what`.
  static std::optional<NumpyArray> of(const pickle::Value& value, const Bytes& file,
                                      const std::string& what);

  /// An array's bytes are decoded only while it is compared.
  Stored entry() const;
};

}  // namespace rankwise
