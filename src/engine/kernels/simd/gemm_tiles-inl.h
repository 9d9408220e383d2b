// The innermost loops of a product: one tile of the result, in vector or in matrix registers, and
// the left rows as each reads them. Highway includes this once for each instruction set.
#if defined(RANKWISE_KERNELS_GEMM_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RANKWISE_KERNELS_GEMM_TILES_INL_H
#undef RANKWISE_KERNELS_GEMM_TILES_INL_H
#else
#define RANKWISE_KERNELS_GEMM_TILES_INL_H
#endif

#include <hwy/cache_control.h>

#include "common/sharding/shares.h"
#include "engine/kernels/simd/amx.h"
#include "engine/kernels/simd/gemm_packing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rankwise::simd::HWY_NAMESPACE {

constexpr int64_t kTileColumns = 2 * kLanes;
constexpr int kMostLevels = 34;

/// Where a tile goes, and what is added to it on the way.
struct TileEnd {
  const float* addends[kMostLevels + 2];
  int64_t strides[kMostLevels + 2];
  int count = 0;
  float* result;
  int64_t result_stride;

  void add(const float* tile, int64_t stride) {
    addends[count] = tile;
    strides[count++] = stride;
  }
};

template <typename Format>
HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (Format::kElements == 2) {
    const hn::Repartition<hwy::bfloat16_t, Floats> pairs;
    Vector odd = all(0);
    sum = hn::ReorderWidenMulAccumulate(Floats(), hn::BitCast(pairs, a), hn::BitCast(pairs, b), sum,
                                        odd);
    return hn::RearrangeToOddPlusEven(sum, odd);
  }
#endif
  return hn::MulAdd(a, b, sum);
}

/// For left factors whose elements are adjacent: the first `kRows` of `rows`, `kLineStride` apart.
template <typename Format, int64_t kRows>
void pack_lines(const Slab& slab, Range rows, float* to) {
  const int64_t count = std::min(kRows, rows.size());
  for (const InnerPiece& piece : slab.pieces) {
    copy_lines<Format>(piece.term->left, piece, rows.begin, count, to + piece.offset);
  }
  std::fill(to + count * kLineStride, to + kRows * kLineStride, 0.0F);
}

/// With `kSideBySide`, the left factors' rows are adjacent. `pack_rows` packs the first `kPanels`
/// tiles of its rows, `kLeftSize` apart.
template <typename Format, bool kSideBySide>
struct Tile {
  struct Registers {};

  static constexpr int64_t kRows = kLanes >= 16 || HWY_ARCH_ARM_A64 ? 12 : 6;
  /// The floats of one word of the rows, where those are packed side by side.
  static constexpr int64_t kRowWidth = (kRows + kLanes - 1) / kLanes * kLanes;
  static constexpr int64_t kPanels = kSideBySide ? 4 : 1;
  static constexpr int64_t kLeftSize = kLineStride * (kSideBySide ? kRowWidth : kRows);

  static void pack_rows(const Slab& slab, Range rows, float* to) {
    if (!kSideBySide) return pack_lines<Format, kRows>(slab, rows, to);
    for (const InnerPiece& piece : slab.pieces) {
      copy_words<Format, kRows, kRowWidth>(piece.term->left, piece, rows.begin, rows.end,
                                           std::min(kPanels, tiles_in(rows.size(), kRows)),
                                           kLeftSize, to + piece.offset * kRowWidth);
    }
  }

  static HWY_NOINLINE void multiply(const float* left, const float* right, const Chain& chain,
                                    const TileEnd& end) {
    constexpr int64_t kRowStep = kSideBySide ? 1 : kLineStride;
    constexpr int64_t kWordStep = kSideBySide ? kRowWidth : 1;
    left += chain.offset * kWordStep;
    right += chain.offset * kTileColumns;
    Vector sums[kRows][2];
#pragma GCC unroll 12
    for (auto& row : sums) row[0] = row[1] = all(0);
#pragma GCC unroll 2
    for (int64_t k = 0; k < chain.words; ++k, left += kWordStep, right += kTileColumns) {
      const Vector first = load(right);
      const Vector second = load(right + kLanes);
      hwy::Prefetch(right + 8 * kTileColumns);
      if constexpr (kLanes >= 16) hwy::Prefetch(right + 8 * kTileColumns + kLanes);
#pragma GCC unroll 12
      for (int64_t i = 0; i < kRows; ++i) {
        const Vector factor = all(left[i * kRowStep]);
        sums[i][0] = multiply_add<Format>(factor, first, sums[i][0]);
        sums[i][1] = multiply_add<Format>(factor, second, sums[i][1]);
      }
    }
    for (int n = 0; n < end.count; ++n) {
      const float* addend = end.addends[n];
#pragma GCC unroll 12
      for (auto& row : sums) {
        row[0] = hn::Add(row[0], load(addend));
        row[1] = hn::Add(row[1], load(addend + kLanes));
        addend += end.strides[n];
      }
    }
    float* result = end.result;
    const int64_t stride = end.result_stride;
#pragma GCC unroll 12
    for (auto& row : sums) {
      store(row[0], result);
      store(row[1], result + kLanes);
      result += stride;
    }
  }
};

#if HWY_TARGET == HWY_AVX3_SPR
template <bool kSideBySide>
struct Tile<AmxWords, kSideBySide> {
  using Registers = amx::Registers;

  static constexpr int64_t kRows = amx::kTileSide;
  static constexpr int64_t kPanels = 1;
  static constexpr int64_t kLeftSize = kLineStride * kRows;

  static void pack_rows(const Slab& slab, Range rows, float* to) {
    if (!kSideBySide) return pack_lines<AmxWords, kRows>(slab, rows, to);
    HWY_ALIGN float staged[kSlabWords * kRows];
    for (const InnerPiece& piece : slab.pieces) {
      copy_words<AmxWords, kRows, kRows>(piece.term->left, piece, rows.begin, rows.end, 1, 0,
                                         staged + piece.offset * kRows);
    }
    for (int64_t k = 0; k < slab.words; k += kLanes) {
      transpose(staged + k * kRows, kRows, kRows, to + k, kLineStride);
    }
  }

  static void multiply(const float* left, const float* right, const Chain& chain,
                       const TileEnd& end) {
    const auto multiply_into = [&](float* result, int64_t stride) {
      amx::multiply_tile(left + chain.offset, kLineStride, right + chain.offset * kTileColumns,
                         chain.words, result, stride);
    };
    if (end.count == 0) return multiply_into(end.result, end.result_stride);
    HWY_ALIGN float sums[kRows * kTileColumns];
    multiply_into(sums, kTileColumns);
    for (int64_t i = 0; i < kRows; ++i) {
      Vector first = load(sums + i * kTileColumns);
      Vector second = load(sums + i * kTileColumns + kLanes);
      for (int n = 0; n < end.count; ++n) {
        const float* addend = end.addends[n] + i * end.strides[n];
        first = hn::Add(first, load(addend));
        second = hn::Add(second, load(addend + kLanes));
      }
      store(first, end.result + i * end.result_stride);
      store(second, end.result + i * end.result_stride + kLanes);
    }
  }
};
#endif

}  // namespace rankwise::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
