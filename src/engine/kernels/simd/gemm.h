#pragma once

#include <cstdint>
#include <vector>

#include "engine/kernels/simd/elements.h"

// The matrix product of a CPU. An element's bits depend on the inner dimension and how it is cut
// into leaves, and on nothing else: not on the other rows and columns, the strides, the threads or,
// in fp32, the width of the vectors.
namespace rankwise::simd {

/// A factor, as lines along the inner dimension: the left one's rows, or the right one's columns.
/// One of the strides is 1.
struct Lines {
  const void* data;
  int64_t line_stride, inner_stride;
};

struct GemmTerm {
  Lines left, right;
  int64_t inner;
  /// The inner dimension is `blocks` equal parts, each of which is halved in units.
  int64_t unit = 1;
  int blocks = 1;
};

/// The sum of some products. Each leaf sums its halved share of every term's blocks, and the leaves
/// are added in a tree that halves them.
struct Gemm {
  int64_t rows, columns;
  std::vector<GemmTerm> terms;
  int64_t leaves = 1;
  /// Of all factors. Otherwise they are fp32.
  bool is_bf16 = false;
  /// Null, or what `pack_right` has made of the right factors.
  const float* packed_right = nullptr;
  /// Null, or added last to each row.
  const float* bias = nullptr;
  Elements result;
  int64_t result_stride = 0;
  /// Whether the finished sum is added to the result.
  bool accumulates = false;
  int threads = 1;
};

void multiply(const Gemm& gemm);

/// Of the instruction set in use.
struct GemmFeatures {
  int64_t lanes;
  bool has_fma, has_bf16, has_amx;
};
GemmFeatures gemm_features();

/// For right factors that meet several left ones. `packed` holds `packed_size(gemm)` floats.
int64_t packed_size(const Gemm& gemm);
void pack_right(const Gemm& gemm, float* packed);

}  // namespace rankwise::simd
