#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "common/numeric/compare.h"

// What the C++ and the Python assertions share.
namespace rankwise::test {

/// `rtol` and `atol` if they are given, else torch.testing's for the coarser of the two dtypes.
Tolerance tolerance_for(at::ScalarType a, at::ScalarType b, std::optional<double> rtol,
                        std::optional<double> atol, bool equal_nan);

/// How two dense tensors differ in shape or values, if they do.
std::optional<std::string> mismatch(const at::Tensor& actual, const at::Tensor& expected,
                                    const Tolerance& tolerance);

/// The dtype, the shape and a checksum that depends on every bit and its position, as text.
std::string fingerprint(const at::Tensor& tensor);

/// Names the `ranks` whose fingerprint is not the commonest one; empty if all are the same.
std::vector<std::string> odd_ones_out(const std::vector<std::string>& fingerprints,
                                      const std::vector<int>& ranks);

/// All failures as one message.
std::string listed(const std::vector<std::string>& failures);

}  // namespace rankwise::test
