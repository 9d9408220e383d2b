#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <vector>

// Matrix products. On a CPU, those of 16-bit floats are summed and returned in fp32.
namespace rankwise {

struct Factors {
  at::Tensor a, b;
  /// The inner dimension is `blocks` equal parts, which leaves share out in units.
  int64_t unit = 1;
  int blocks = 1;
};

/// Right factors in the form that our kernel reads, for as long as they do not change.
struct PackedFactors {
  at::Tensor values;
  std::vector<int64_t> versions;
};

/// The leaves of a summation tree, as `halved_share` deals the inner dimension to them. If there
/// are none, any order will do, and so any library.
using Leaves = std::optional<int64_t>;

struct ProductOptions {
  Leaves leaves;
  /// If defined, added to each row.
  at::Tensor bias;
  /// Null, or where the right factors may be kept for the next product with them.
  PackedFactors* packed = nullptr;
  /// Whether the result may have the factors' type, as nothing will be added to it.
  bool may_round = false;
};

/// The sum of the products.
at::Tensor product(const std::vector<Factors>& terms, const ProductOptions& options = {});
inline at::Tensor product(const at::Tensor& a, const at::Tensor& b) { return product({{a, b}}); }

/// `sum += a * b`, or `sum = a * b` if it is undefined.
void add_product(at::Tensor& sum, const Factors& factors, Leaves leaves = {});

/// What `PackedFactors` take on this CPU, for each element, where any order will do.
int64_t packed_element_bytes(at::ScalarType type);

/// Names the instructions that products of that type use here. CPUs that differ in them round
/// apart.
std::string_view arithmetic_of(at::ScalarType type);

}  // namespace rankwise
