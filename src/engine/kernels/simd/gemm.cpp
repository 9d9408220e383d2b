// The loops follow Goto and van de Geijn (2008): a slab of the right factor stays in the
// second-level cache, a few lines of the left one in the first, and a tile of the result in
// registers.
#include "engine/kernels/simd/gemm.h"

#include <algorithm>

#include "common/base/openmp.h"
#include "common/sharding/shares.h"
#include "engine/kernels/simd/scratch.h"

#define RANKWISE_WANTS_BF16
#include "engine/kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/simd/gemm.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include "engine/kernels/simd/gemm_tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rankwise::simd::HWY_NAMESPACE {

#if HWY_NATIVE_DOT_BF16
constexpr bool kHasBf16 = true;
#else
constexpr bool kHasBf16 = false;
#endif

constexpr int64_t kBlockRows = 1056;
constexpr int64_t kBlockColumns = kLanes >= 16 ? 512 : 256;

/// With room for what `transpose` writes past the end.
int64_t panel_size(const Slab& slab) { return (slab.words + 3) * kTileColumns; }

/// Where a slab's panels start, when all are packed at once.
int64_t packed_start(const Gemm& gemm, const GemmPlan& plan, const Slab& slab) {
  const int64_t words = slab.start + 3 * (&slab - plan.slabs.data());
  return words * tiles_in(gemm.columns, kTileColumns) * kTileColumns;
}

/// A panel for each tile of `columns`.
template <typename Format>
void pack_columns(const Slab& slab, Range columns, float* to) {
  const int64_t size = panel_size(slab);
  for (const InnerPiece& piece : slab.pieces) {
    const Lines& lines = piece.term->right;
    float* out = to + piece.offset * kTileColumns;
    if (lines.line_stride == 1) {
      copy_words<Format, kTileColumns, kTileColumns>(lines, piece, columns.begin, columns.end,
                                                     tiles_in(columns.size(), kTileColumns), size,
                                                     out);
      continue;
    }
    HWY_ALIGN float staged[kLanes * kLineStride];
    for (int64_t j = 0; j < tiles_in(columns.size(), kTileColumns) * kTileColumns; j += kLanes) {
      const int64_t count = std::clamp<int64_t>(columns.size() - j, 0, kLanes);
      std::fill(staged + count * kLineStride, std::end(staged), 0.0F);
      copy_lines<Format>(lines, piece, columns.begin + j, count, staged);
      transpose(staged, kLineStride, piece.words, out + j / kTileColumns * size + j % kTileColumns,
                kTileColumns);
    }
  }
}

/// One thread's part of the result. With `kSideBySide`, the left factors' rows are adjacent.
template <typename Format, bool kSideBySide>
class Part {
 public:
  Part(const Gemm& gemm, const GemmPlan& plan) : gemm_(gemm), plan_(plan) {}

  void run(Range rows, Range columns) {
    [[maybe_unused]] const typename Kernel::Registers registers;
    for (int64_t j = columns.begin; j < columns.end; j += kBlockColumns) {
      for (int64_t i = rows.begin; i < rows.end; i += kBlockRows) {
        run_block({i, std::min(i + kBlockRows, rows.end)},
                  {j, std::min(j + kBlockColumns, columns.end)});
      }
    }
  }

 private:
  using Kernel = Tile<Format, kSideBySide>;
  static constexpr int64_t kTileRows = Kernel::kRows;
  static constexpr int64_t kTileSize = kTileRows * kTileColumns;
  static constexpr int64_t kPanels = Kernel::kPanels;
  static constexpr int64_t kLeftSize = Kernel::kLeftSize;

  void run_block(Range rows, Range columns) {
    thread_local Scratch stacks, panels, lines;
    const int64_t across = tiles_in(columns.size(), kTileColumns);
    level_size_ = tiles_in(rows.size(), kTileRows) * across * kTileSize;
    float* const stack = stacks.take(plan_.levels * level_size_);
    float* const left = lines.take(kPanels * kLeftSize);
    for (const Slab& slab : plan_.slabs) {
      const int64_t size = panel_size(slab);
      const float* right = nullptr;
      if (gemm_.packed_right != nullptr) {
        right = gemm_.packed_right + packed_start(gemm_, plan_, slab) +
                columns.begin / kTileColumns * size;
      } else {
        float* own = panels.take(across * size);
        pack_columns<Format>(slab, columns, own);
        right = own;
      }
      for (int64_t down = 0; down * kTileRows < rows.size(); ++down) {
        const int64_t i = rows.begin + down * kTileRows;
        if (down % kPanels == 0) Kernel::pack_rows(slab, {i, rows.end}, left);
        for (int64_t n = 0; n < across; ++n) {
          const int64_t j = columns.begin + n * kTileColumns;
          run_tile(slab, left + down % kPanels * kLeftSize, right + n * size, stack,
                   (down * across + n) * kTileSize, {i, std::min(i + kTileRows, rows.end)},
                   {j, std::min(j + kTileColumns, columns.end)});
        }
      }
    }
  }

  /// The tile's partial sums lie at `place` in each level of `stack`.
  HWY_INLINE void run_tile(const Slab& slab, const float* left, const float* right, float* stack,
                           int64_t place, Range rows, Range columns) {
    const auto partial_sum = [&](int level, bool is_local) {
      return is_local ? local_[level] : stack + level * level_size_ + place;
    };
    for (const Chain& chain : slab.chains) {
      TileEnd end;
      for (int n = 0; n < chain.merges; ++n) {
        end.add(partial_sum(chain.level + chain.merges - 1 - n, n < chain.local_merges),
                kTileColumns);
      }
      const auto multiply = [&](float* result, int64_t stride) HWY_ATTR {
        end.result = result;
        end.result_stride = stride;
        Kernel::multiply(left, right, chain, end);
      };
      if (&chain != &plan_.slabs.back().chains.back()) {
        multiply(partial_sum(chain.level, chain.is_local), kTileColumns);
        continue;
      }
      const Elements corner = gemm_.result + (rows.begin * gemm_.result_stride + columns.begin);
      if (rows.size() < kTileRows || columns.size() < kTileColumns || corner.is_bf16) {
        multiply(local_[0], kTileColumns);
        copy_out(corner, rows.size(), columns);
        continue;
      }
      auto* result = static_cast<float*>(corner.data);
      if (gemm_.bias != nullptr) end.add(gemm_.bias + columns.begin, 0);
      if (gemm_.accumulates) end.add(result, gemm_.result_stride);
      multiply(result, gemm_.result_stride);
    }
  }

  /// For a tile that registers cannot write as they are.
  void copy_out(Elements corner, int64_t rows, Range columns) const {
    const float* bias = gemm_.bias;
    const bool accumulates = gemm_.accumulates;
    for (int64_t i = 0; i < rows; ++i) {
      const Elements result = corner + i * gemm_.result_stride;
      for_each_run<float>(columns.size(), [&](const auto& run) HWY_ATTR {
        Vector sum = load(local_[0] + i * kTileColumns + run.start);
        if (bias != nullptr) sum = hn::Add(sum, run.load(bias + columns.begin));
        run.store(accumulates ? hn::Add(sum, run.load(result)) : sum, result);
      });
    }
  }

  const Gemm& gemm_;
  const GemmPlan& plan_;
  int64_t level_size_ = 0;
  HWY_ALIGN float local_[kMostLevels][kTileSize];
};

/// Calls `work(format, plan)` with the words that suit the factors and the instruction set.
void with_plan(const Gemm& gemm, const auto& work) {
  const auto run = [&](auto format) {
    work(format, GemmPlan(gemm, format.kElements, format.kGrain));
  };
  if (!gemm.is_bf16) return run(Fp32Words());
#if HWY_TARGET == HWY_AVX3_SPR
  if (amx::is_usable()) return run(AmxWords());
#endif
  // The baseline emulates the instructions, which lets every machine test that path.
#if HWY_NATIVE_DOT_BF16 || HWY_TARGET == HWY_SSE2 || HWY_TARGET == HWY_EMU128
  run(PairedBf16Words());
#else
  run(WidenedBf16Words());
#endif
}

/// Thread `thread`'s share of `count` rows or columns, in whole tiles.
Range tiles_of(int64_t count, int64_t side, int thread, int threads) {
  const Range tiles = share(tiles_in(count, side), threads, thread);
  return {std::min(tiles.begin * side, count), std::min(tiles.end * side, count)};
}

void multiply(const Gemm& gemm) {
  with_plan(gemm, [&]<typename Format>(Format /*format*/, const GemmPlan& plan) {
    run_on_team(gemm.threads, [&](int thread, int threads) {
      // The factor that threads do not split, each packs whole.
      const int down = gemm.rows > gemm.columns ? threads : 1;
      const Range rows = tiles_of(gemm.rows, Tile<Format, false>::kRows, thread % down, down);
      const Range columns = tiles_of(gemm.columns, kTileColumns, thread / down, threads / down);
      if (std::ranges::all_of(gemm.terms, [](auto& t) { return t.left.inner_stride == 1; })) {
        Part<Format, false>(gemm, plan).run(rows, columns);
      } else {
        Part<Format, true>(gemm, plan).run(rows, columns);
      }
    });
  });
}

int64_t packed_size(const Gemm& gemm) {
  int64_t size = 0;
  with_plan(gemm, [&](auto /*format*/, const GemmPlan& plan) {
    const Slab& last = plan.slabs.back();
    size = packed_start(gemm, plan, last) + tiles_in(gemm.columns, kTileColumns) * panel_size(last);
  });
  return size;
}

void pack_right(const Gemm& gemm, float* packed) {
  if (gemm.columns == 0) return;  // the factors may be null
  with_plan(gemm, [&]<typename Format>(Format /*format*/, const GemmPlan& plan) {
    run_on_team(gemm.threads, [&](int thread, int threads) {
      const Range columns = tiles_of(gemm.columns, kTileColumns, thread, threads);
      for (const Slab& slab : plan.slabs) {
        const int64_t before = columns.begin / kTileColumns * panel_size(slab);
        pack_columns<Format>(slab, columns, packed + packed_start(gemm, plan, slab) + before);
      }
    });
  });
}

GemmFeatures gemm_features() {
  GemmFeatures features{kLanes, HWY_NATIVE_FMA != 0, kHasBf16, false};
#if HWY_TARGET == HWY_AVX3_SPR
  features.has_amx = amx::is_usable();
#endif
  return features;
}

}  // namespace rankwise::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rankwise::simd {

HWY_EXPORT(multiply);
HWY_EXPORT(packed_size);
HWY_EXPORT(pack_right);
HWY_EXPORT(gemm_features);

GemmFeatures gemm_features() { return HWY_DYNAMIC_DISPATCH(gemm_features)(); }
void multiply(const Gemm& gemm) { HWY_DYNAMIC_DISPATCH(multiply)(gemm); }
int64_t packed_size(const Gemm& gemm) { return HWY_DYNAMIC_DISPATCH(packed_size)(gemm); }
void pack_right(const Gemm& gemm, float* packed) { HWY_DYNAMIC_DISPATCH(pack_right)(gemm, packed); }

}  // namespace rankwise::simd
#endif
