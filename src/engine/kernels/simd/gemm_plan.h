#pragma once

#include <cstdint>
#include <vector>

#include "engine/kernels/simd/gemm.h"

// The order of a product's additions, as a program for a stack of partial sums. Lengths are in
// words: an fp32 element or, for bf16 instructions, a pair of elements.
namespace rankwise::simd {

/// The most words that one accumulator sums, and that are packed at a time. It decides the bits.
inline constexpr int64_t kSlabWords = 256;

/// Elements of one term, and where in a slab they are packed.
struct InnerPiece {
  const GemmTerm* term;
  int64_t begin, elements;
  int64_t offset, words;
};

/// Sums some words of a slab from zero, adds the top `merges` partial sums, and leaves that at
/// `level` of the stack.
struct Chain {
  int64_t offset, words;
  int level = 0, merges = 0;
  /// A partial sum that one slab makes and uses up need not leave the first-level cache. These are
  /// how many of the merged ones are such, and whether this one is.
  int local_merges = 0;
  bool is_local = false;
};

struct Slab {
  std::vector<InnerPiece> pieces;
  std::vector<Chain> chains;
  /// The words of all slabs before, and its own.
  int64_t start = 0, words = 0;
};

struct GemmPlan {
  /// Each piece takes a multiple of `grain` words.
  GemmPlan(const Gemm& gemm, int64_t elements_per_word, int64_t grain);

  /// The last chain of the last one gives the result.
  std::vector<Slab> slabs;
  /// How high the stack stands between two slabs.
  int levels = 0;
};

}  // namespace rankwise::simd
