// Highway includes this file once for each instruction set. Those after AVX-512 add nothing here.
#define HWY_DISABLED_TARGETS ((HWY_AVX3 - 1) | HWY_SSSE3)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/numeric/simd.cpp"

#include "common/numeric/simd.h"

#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <array>
#include <cstring>

#include "common/numeric/element.h"

HWY_BEFORE_NAMESPACE();
namespace rankwise::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr size_t kMaxLanes = 8;
using Doubles = hn::CappedTag<double, kMaxLanes>;
using Floats = hn::Rebind<float, Doubles>;
using Words = hn::Rebind<uint32_t, Doubles>;
using Counts = hn::RebindToSigned<Doubles>;
using Vector = hn::Vec<Doubles>;

template <typename T>
HWY_INLINE auto load_lanes(const std::byte* at) {
  // As bytes, since a tensor in a file may start at any address.
  const hn::Rebind<T, Doubles> tag;
  const hn::Repartition<uint8_t, decltype(tag)> bytes;
  return hn::BitCast(tag, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(at)));
}

struct Fp64 {
  static constexpr size_t kWidth = 8;
  static HWY_INLINE Vector load(const std::byte* at) { return load_lanes<double>(at); }
};

struct Fp32 {
  static constexpr size_t kWidth = 4;
  static HWY_INLINE Vector load(const std::byte* at) {
    return hn::PromoteTo(Doubles(), load_lanes<float>(at));
  }
};

struct Bf16 {
  static constexpr size_t kWidth = 2;
  static HWY_INLINE Vector load(const std::byte* at) {
    const auto bits = hn::ShiftLeft<16>(hn::PromoteTo(Words(), load_lanes<uint16_t>(at)));
    return hn::PromoteTo(Doubles(), hn::BitCast(Floats(), bits));
  }
};

struct Fp16 {
  static constexpr size_t kWidth = 2;
  static HWY_INLINE Vector load(const std::byte* at) {
    const auto floats = hn::PromoteTo(Floats(), load_lanes<hwy::float16_t>(at));
    if constexpr (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) {
      return hn::PromoteTo(Doubles(), floats);
    } else {
      // Converting without hardware, Highway may turn infinity and NaN into numbers from 2^16 on.
      const auto special = hn::Gt(hn::Abs(floats), hn::Set(Floats(), 65504.0F));
      const auto exponent = hn::BitCast(Floats(), hn::Set(Words(), 0x7f800000U));
      return hn::PromoteTo(Doubles(), hn::Or(floats, hn::IfThenElseZero(special, exponent)));
    }
  }
};

/// The last `count` elements, which are fewer than a vector, followed by zeros.
template <typename Format>
HWY_INLINE Vector load_rest(const std::byte* at, size_t count) {
  std::array<std::byte, kMaxLanes * Format::kWidth> padded{};
  std::memcpy(padded.data(), at, count * Format::kWidth);
  return Format::load(padded.data());
}

HWY_INLINE double total(Vector v) { return hn::GetLane(hn::SumOfLanes(Doubles(), v)); }

template <bool kStepped>
HWY_INLINE Vector allowance(Vector candidate, Vector reference, Vector rtol, Vector atol) {
  if constexpr (kStepped) {
    const auto exponent = hn::BitCast(Doubles(), hn::Set(Counts(), 0x7ff0000000000000));
    const auto power = hn::Min(hn::And(candidate, exponent), hn::And(reference, exponent));
    return hn::Max(atol, hn::Mul(rtol, power));
  } else {
    // With Abs between them the two are never fused, so all targets round as torch does.
    return hn::Add(atol, hn::Abs(hn::Mul(rtol, reference)));
  }
}

template <typename Format, bool kStepped = false>
Sums sums_of(const std::byte* candidate, const std::byte* reference, size_t count,
             const Tolerance& tolerance) {
  const Doubles tag;
  const size_t lanes = hn::Lanes(tag);
  const Vector rtol = hn::Set(tag, tolerance.rtol);
  const Vector atol = hn::Set(tag, tolerance.atol);
  Vector cc = hn::Zero(tag), rr = cc, dd = cc, dr = cc, greatest = cc;
  auto outside = hn::Zero(Counts());
  const auto take = [&](Vector c, Vector r) HWY_ATTR {
    const Vector d = hn::Sub(c, r);
    cc = hn::MulAdd(c, c, cc);
    rr = hn::MulAdd(r, r, rr);
    dd = hn::MulAdd(d, d, dd);
    dr = hn::MulAdd(d, r, dr);
    const Vector distance = hn::Abs(d);
    const auto far = hn::Gt(distance, allowance<kStepped>(c, r, rtol, atol));
    greatest = hn::Max(greatest, hn::IfThenElseZero(far, distance));
    outside = hn::Sub(outside, hn::BitCast(Counts(), hn::VecFromMask(tag, far)));
  };
  size_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    take(Format::load(candidate + i * Format::kWidth),
         Format::load(reference + i * Format::kWidth));
  }
  if (i < count) {
    take(load_rest<Format>(candidate + i * Format::kWidth, count - i),
         load_rest<Format>(reference + i * Format::kWidth, count - i));
  }
  return {total(cc),
          total(rr),
          total(dd),
          total(dr),
          hn::GetLane(hn::MaxOfLanes(tag, greatest)),
          hn::GetLane(hn::SumOfLanes(Counts(), outside))};
}

template <typename Format>
void widen_from(const std::byte* data, DType dtype, size_t count, double* out) {
  const size_t lanes = hn::Lanes(Doubles());
  size_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    hn::StoreU(Format::load(data + i * Format::kWidth), Doubles(), out + i);
  }
  widen_elements(data + i * Format::kWidth, dtype, count - i, out + i);
}

Sums sums_on_target(const std::byte* candidate, const std::byte* reference, DType dtype,
                    size_t count, const Tolerance& tolerance) {
  const auto loop = tolerance.stepped          ? sums_of<Fp64, true>
                    : dtype == DType::Float32  ? sums_of<Fp32>
                    : dtype == DType::BFloat16 ? sums_of<Bf16>
                    : dtype == DType::Float16  ? sums_of<Fp16>
                                               : sums_of<Fp64>;
  return loop(candidate, reference, count, tolerance);
}

void widen_on_target(const std::byte* data, DType dtype, size_t count, double* out) {
  const auto loop = dtype == DType::Float64    ? widen_from<Fp64>
                    : dtype == DType::Float32  ? widen_from<Fp32>
                    : dtype == DType::BFloat16 ? widen_from<Bf16>
                    : dtype == DType::Float16  ? widen_from<Fp16>
                                               : widen_elements;
  loop(data, dtype, count, out);
}

}  // namespace rankwise::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rankwise::simd {

HWY_EXPORT(sums_on_target);
HWY_EXPORT(widen_on_target);

bool reads(DType dtype) { return is_floating(dtype) && size_of(dtype) > 1; }

Sums sums(const std::byte* candidate, const std::byte* reference, DType dtype, size_t count,
          const Tolerance& tolerance) {
  return HWY_DYNAMIC_DISPATCH(sums_on_target)(candidate, reference, dtype, count, tolerance);
}

void widen(const std::byte* data, DType dtype, size_t count, double* out) {
  HWY_DYNAMIC_DISPATCH(widen_on_target)(data, dtype, count, out);
}

}  // namespace rankwise::simd
#endif
