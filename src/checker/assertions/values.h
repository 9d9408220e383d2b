#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/numeric/compare.h"

// What the C++ and the Python assertions share.
namespace rankwise::test {

/// A torch tensor's values in host memory.
struct Values {
  /// `dtype` is torch's name for it, and `strides` count elements. Throws if it cannot be read.
  Values(const void* data, std::string_view dtype, const Shape& shape, const Shape& strides);

  std::string dtype;
  Shape shape;
  bool is_complex = false;
  /// Complex numbers are pairs along one more dimension.
  TensorView view;
};

/// `rtol` and `atol` if they are given, else torch.testing's for the coarser of the two dtypes.
Tolerance tolerance_for(const Values& a, const Values& b, std::optional<double> rtol,
                        std::optional<double> atol, bool equal_nan);

/// How two tensors differ in shape or values, if they do.
std::optional<std::string> mismatch(const Values& actual, const Values& expected,
                                    const Tolerance& tolerance);

/// The dtype, the shape and a checksum that depends on every bit and its position, as text.
std::string fingerprint(const Values& tensor);

/// Names the `ranks` whose fingerprint is not the commonest one; empty if all are the same.
std::vector<std::string> odd_ones_out(const std::vector<std::string>& fingerprints,
                                      const std::vector<int>& ranks);

/// All failures as one message.
std::string listed(const std::vector<std::string>& failures);

}  // namespace rankwise::test
