// Copies a product's factors to where its tiles read them. Highway includes this once for each
// instruction set.
#if defined(RANKWISE_KERNELS_GEMM_PACKING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RANKWISE_KERNELS_GEMM_PACKING_INL_H
#undef RANKWISE_KERNELS_GEMM_PACKING_INL_H
#else
#define RANKWISE_KERNELS_GEMM_PACKING_INL_H
#endif

#include <cstring>

#include "engine/kernels/simd/amx.h"
#include "engine/kernels/simd/gemm_plan.h"
#include "engine/kernels/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rankwise::simd::HWY_NAMESPACE {

/// A line of a slab, with room for the last vector to overhang.
constexpr int64_t kLineStride = kSlabWords + 16;

HWY_INLINE int64_t tiles_in(int64_t count, int64_t side) { return (count + side - 1) / side; }

// How elements become words. `along` reads a vector of one line's words, and `across` one word of
// each of a vector of lines, whose next elements lie at `next`. Zeros fill a piece up to a
// multiple of `kGrain` words.

struct Fp32Words {
  using Element = float;
  static constexpr int64_t kElements = 1, kGrain = 1;
  static HWY_INLINE Vector along(const float* from) { return load(from); }
  static HWY_INLINE Vector across(const float* from, const float* /*next*/) { return load(from); }
};

struct WidenedBf16Words {
  using Element = uint16_t;
  static constexpr int64_t kElements = 1, kGrain = 1;
  static HWY_INLINE Vector along(const uint16_t* from) {
    return from_bf16(hn::LoadU(HalfWords(), from));
  }
  static HWY_INLINE Vector across(const uint16_t* from, const uint16_t* /*next*/) {
    return along(from);
  }
};

#if HWY_TARGET != HWY_SCALAR
struct PairedBf16Words {
  using Element = uint16_t;
  static constexpr int64_t kElements = 2, kGrain = 1;
  static HWY_INLINE Vector along(const uint16_t* from) {
    return hn::BitCast(Floats(), hn::LoadU(hn::ScalableTag<uint16_t>(), from));
  }
  static HWY_INLINE Vector across(const uint16_t* from, const uint16_t* next) {
    const auto lower = hn::PromoteTo(Words(), hn::LoadU(HalfWords(), from));
    return hn::Or(hn::BitCast(Floats(), lower), WidenedBf16Words::along(next));
  }
};

struct AmxWords : PairedBf16Words {
  static constexpr int64_t kGrain = amx::kRegisterSide;
};
#endif

/// The first `count` elements at `from`, and zeros to fill a vector.
template <typename Element>
struct Padded {
  Padded(const Element* from, int64_t count) {
    if (count > 0) std::memcpy(values, from, count * sizeof(Element));
  }
  Element values[2 * kLanes] = {};
};

/// Lines [`first`, `first + count`) of a piece whose elements are adjacent, `kLineStride` apart.
template <typename Format>
HWY_INLINE void copy_lines(const Lines& lines, const InnerPiece& piece, int64_t first,
                           int64_t count, float* to) {
  constexpr int64_t kStep = kLanes * Format::kElements;
  const int64_t elements = piece.elements;
  for (int64_t line = 0; line < count; ++line) {
    const auto* from = static_cast<const Format::Element*>(lines.data) +
                       (first + line) * lines.line_stride + piece.begin;
    float* out = to + line * kLineStride;
    int64_t k = 0;
    for (; k + kStep <= elements; k += kStep, out += kLanes) store(Format::along(from + k), out);
    if (k < elements) store(Format::along(Padded(from + k, elements - k).values), out);
  }
}

/// For a piece whose lines are adjacent: `panels` panels, `panel_size` apart, in which each word is
/// `kWidth` floats that start with the next `kLines` lines. There are lines up to `end`.
template <typename Format, int64_t kLines, int64_t kWidth>
HWY_INLINE void copy_words(const Lines& lines, const InnerPiece& piece, int64_t first, int64_t end,
                           int64_t panels, int64_t panel_size, float* to) {
  const int64_t stride = lines.inner_stride;
  const int64_t elements = piece.elements;
  const auto* from = static_cast<const Format::Element*>(lines.data) + piece.begin * stride;
  for (int64_t k = 0; k < elements; k += Format::kElements, to += kWidth) {
    const auto* word = from + k * stride;
    const bool is_whole = k + Format::kElements <= elements;
    const auto* next = is_whole ? word + (Format::kElements - 1) * stride : word;
    for (int64_t panel = 0; panel < panels; ++panel) {
      for (int64_t lane = 0; lane < kWidth; lane += kLanes) {
        const int64_t line = first + panel * kLines + lane;
        float* out = to + panel * panel_size + lane;
        if (HWY_LIKELY(line + kLanes <= end && is_whole)) {
          store(Format::across(word + line, next + line), out);
          continue;
        }
        const int64_t count = std::clamp<int64_t>(end - line, 0, kLanes);
        store(Format::across(Padded(word + std::min(line, end), count).values,
                             Padded(next + std::min(line, end), is_whole ? count : 0).values),
              out);
      }
    }
  }
  if constexpr (Format::kGrain > 1) {
    const int64_t missing = piece.words - tiles_in(elements, Format::kElements);
    for (int64_t panel = 0; panel < panels; ++panel) {
      std::fill_n(to + panel * panel_size, missing * kWidth, 0.0F);
    }
  }
}

}  // namespace rankwise::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
