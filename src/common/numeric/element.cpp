#include "common/numeric/element.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

namespace rankwise {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Which bit patterns of a small float are not numbers.
enum class Specials { Ieee, AllOnesIsNan, NegativeZeroIsNan };

template <int kExponentBits, int kMantissaBits, int kBias, Specials kSpecials>
double small_float(unsigned bits) {
  constexpr unsigned kSign = 1U << (kExponentBits + kMantissaBits);
  constexpr unsigned kOne = 1U << kMantissaBits;
  const unsigned magnitude = bits & (kSign - 1);
  const int exponent = static_cast<int>(magnitude >> kMantissaBits);
  const unsigned mantissa = magnitude & (kOne - 1);
  double value = exponent == 0 ? std::ldexp(mantissa, 1 - kBias - kMantissaBits)
                               : std::ldexp(kOne + mantissa, exponent - kBias - kMantissaBits);
  if (kSpecials == Specials::Ieee && magnitude >= kSign - kOne) {
    value = mantissa == 0 ? kInfinity : kNan;
  }
  if (kSpecials == Specials::AllOnesIsNan && magnitude == kSign - 1) value = kNan;
  if (kSpecials == Specials::NegativeZeroIsNan && bits == kSign) value = kNan;
  return (bits & kSign) != 0 ? -value : value;
}

double power_of_two(unsigned bits) {
  return bits == 0xff ? kNan : std::ldexp(1.0, static_cast<int>(bits) - 127);
}

template <double (*kDecode)(unsigned)>
auto byte_reader() {
  static const auto table = [] {
    std::array<double, 256> values{};
    for (unsigned bits = 0; bits < values.size(); ++bits) values[bits] = kDecode(bits);
    return values;
  }();
  return [](const std::byte* at) { return table[load<uint8_t>(at)]; };
}

template <typename T>
auto plain_reader() {
  return [](const std::byte* at) { return load<T>(at); };
}

/// Calls `use` with a function from the address of an element to its value.
template <typename Use>
auto with_reader(DType dtype, const Use& use) {
  switch (dtype) {
    case DType::Float64:
      return use(plain_reader<double>());
    case DType::Float32:
      return use(plain_reader<float>());
    case DType::BFloat16:
      return use([](const std::byte* at) {
        return std::bit_cast<float>(static_cast<uint32_t>(load<uint16_t>(at)) << 16);
      });
    case DType::Float16:
      return use([](const std::byte* at) {
        return small_float<5, 10, 15, Specials::Ieee>(load<uint16_t>(at));
      });
    case DType::Float8E4M3:
      return use(byte_reader<small_float<4, 3, 7, Specials::AllOnesIsNan>>());
    case DType::Float8E5M2:
      return use(byte_reader<small_float<5, 2, 15, Specials::Ieee>>());
    case DType::Float8E4M3Fnuz:
      return use(byte_reader<small_float<4, 3, 8, Specials::NegativeZeroIsNan>>());
    case DType::Float8E5M2Fnuz:
      return use(byte_reader<small_float<5, 2, 16, Specials::NegativeZeroIsNan>>());
    case DType::Float8E8M0:
      return use(byte_reader<power_of_two>());
    case DType::Int64:
      return use(plain_reader<int64_t>());
    case DType::Int32:
      return use(plain_reader<int32_t>());
    case DType::Int16:
      return use(plain_reader<int16_t>());
    case DType::Int8:
      return use(plain_reader<int8_t>());
    case DType::UInt64:
      return use(plain_reader<uint64_t>());
    case DType::UInt32:
      return use(plain_reader<uint32_t>());
    case DType::UInt16:
      return use(plain_reader<uint16_t>());
    case DType::UInt8:
      return use(plain_reader<uint8_t>());
    case DType::Bool:
      break;
  }
  return use([](const std::byte* at) { return *at != std::byte{0}; });
}

}  // namespace

long double element_value(const std::byte* address, DType dtype) {
  return with_reader(dtype, [&](auto read) { return static_cast<long double>(read(address)); });
}

void widen_elements(const std::byte* data, DType dtype, size_t count, double* out) {
  with_reader(dtype, [&](auto read) {
    const size_t width = size_of(dtype);
    for (size_t i = 0; i < count; ++i) out[i] = static_cast<double>(read(data + i * width));
  });
}

}  // namespace rankwise
