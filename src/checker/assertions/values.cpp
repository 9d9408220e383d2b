#include "checker/assertions/values.h"

#include <xxhash.h>

#include <algorithm>
#include <cmath>
#include <complex>
#include <map>
#include <span>
#include <utility>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/numeric/convert.h"
#include "common/numeric/element.h"
#include "common/weights/torch_types.h"

namespace rankwise::test {
namespace {

using Complex = std::complex<double>;

std::pair<double, double> default_rtol_and_atol(DType dtype) {
  switch (dtype) {
    case DType::Float64:
      return {1e-7, 1e-7};
    case DType::Float32:
      return {1.3e-6, 1e-5};
    case DType::Float16:
      return {1e-3, 1e-5};
    case DType::BFloat16:
      return {1.6e-2, 1e-5};
    default:
      return {0, 0};
  }
}

std::string how_many(int64_t outside, int64_t count, const Tolerance& tolerance) {
  const auto rule =
      tolerance.rtol == 0 && tolerance.atol == 0
          ? std::string()
          : fmt::format(" by more than rtol={:g}, atol={:g}", tolerance.rtol, tolerance.atol);
  return fmt::format("{} of {} differ{}{}", with_commas(outside), counted(count, "element"),
                     outside == 1 ? "s" : "", rule);
}

std::string element(const Values& tensor, const Shape& index) {
  const TensorView& view = tensor.view;
  const auto width = static_cast<int64_t>(size_of(view.dtype));
  const std::byte* address = view.data;
  for (size_t dim = 0; dim < index.size(); ++dim) address += index[dim] * view.strides[dim] * width;
  const long double value = element_value(address, view.dtype);
  if (tensor.is_complex) {
    return fmt::format("{}{:+}j", static_cast<double>(value),
                       static_cast<double>(element_value(address + width, view.dtype)));
  }
  if (!is_floating(view.dtype)) return fmt::format("{:.0f}", value);
  if (view.dtype == DType::Float64) return fmt::format("{}", static_cast<double>(value));
  return fmt::format("{}", static_cast<float>(value));
}

std::string worst_at(const Shape& index, const Values& actual, const Values& expected) {
  return fmt::format("{}{} instead of {}", index.empty() ? "" : fmt::format("worst at {}: ", index),
                     element(actual, index), element(expected, index));
}

std::vector<Complex> to_complex(const Values& tensor) {
  const std::vector<double> parts = to_doubles(tensor.view);
  std::vector<Complex> numbers(element_count(tensor.shape));
  for (size_t i = 0; i < numbers.size(); ++i) {
    numbers[i] = tensor.is_complex ? Complex(parts[2 * i], parts[2 * i + 1]) : parts[i];
  }
  return numbers;
}

/// As `torch.isclose`.
bool is_close(Complex a, Complex b, const Tolerance& tolerance) {
  const auto is_nan = [](Complex z) { return std::isnan(z.real()) || std::isnan(z.imag()); };
  if (a == b || (tolerance.equal_nan && is_nan(a) && is_nan(b))) return true;
  const double distance = std::abs(a - b);
  return std::isfinite(distance) && distance <= tolerance.atol + tolerance.rtol * std::abs(b);
}

/// The rule applies to the modulus, which the kernel does not know.
std::optional<std::string> complex_mismatch(const Values& actual, const Values& expected,
                                            const Tolerance& tolerance) {
  const auto a = to_complex(actual);
  const auto b = to_complex(expected);
  int64_t outside = 0;
  int64_t worst = 0;
  double farthest = -1;
  for (int64_t i = 0; i < std::ssize(a); ++i) {
    if (is_close(a[i], b[i], tolerance)) continue;
    ++outside;
    const double distance = std::abs(a[i] - b[i]);
    if (std::isnan(farthest) || distance <= farthest) continue;
    farthest = distance;
    worst = i;
  }
  if (outside == 0) return std::nullopt;
  Shape index(actual.shape.size());
  for (auto dim = index.size(); dim-- > 0; worst /= actual.shape[dim])
    index[dim] = worst % actual.shape[dim];
  return how_many(outside, std::ssize(a), tolerance) + "; " + worst_at(index, actual, expected);
}

}  // namespace

Values::Values(const void* data, std::string_view dtype, const Shape& shape, const Shape& strides)
    : dtype(dtype), shape(shape) {
  const auto type = torch_type_named(dtype);
  if (!type) {
    fail("tensors of type {} are not supported: convert to a real float, integer or bool type",
         dtype);
  }
  if (data == nullptr && element_count(shape) > 0) {
    fail(
        "a tensor of shape {} holds no values: it is fake, on the meta device or inside vmap, or "
        "its storage was freed, as FSDP does between steps",
        shape);
  }
  is_complex = type->complex;
  view = {static_cast<const std::byte*>(data), type->dtype, shape, strides};
  if (!is_complex) return;
  for (int64_t& stride : view.strides) stride *= 2;
  view.shape.push_back(2);
  view.strides.push_back(1);
}

Tolerance tolerance_for(const Values& a, const Values& b, std::optional<double> rtol,
                        std::optional<double> atol, bool equal_nan) {
  if (rtol.has_value() != atol.has_value()) {
    fail("only {} is given: give both rtol and atol, or neither", rtol ? "rtol" : "atol");
  }
  const auto [a_rtol, a_atol] = default_rtol_and_atol(a.view.dtype);
  const auto [b_rtol, b_atol] = default_rtol_and_atol(b.view.dtype);
  return {.rtol = rtol.value_or(std::max(a_rtol, b_rtol)),
          .atol = atol.value_or(std::max(a_atol, b_atol)),
          .equal_nan = equal_nan};
}

std::optional<std::string> mismatch(const Values& actual, const Values& expected,
                                    const Tolerance& tolerance) {
  if (actual.shape != expected.shape) {
    return fmt::format("shape {} instead of {}", actual.shape, expected.shape);
  }
  if (actual.is_complex || expected.is_complex)
    return complex_mismatch(actual, expected, tolerance);
  const Comparison found = compare(actual.view, expected.view, tolerance);
  if (found.outside == 0) return std::nullopt;
  const auto worst = worst_at(found.worst->index, actual, expected);
  if (actual.shape.empty()) {
    const bool exact = tolerance.rtol == 0 && tolerance.atol == 0;
    return exact ? worst
                 : fmt::format("{} (rtol={:g}, atol={:g})", worst, tolerance.rtol, tolerance.atol);
  }
  const auto overall =
      found.nonfinite_outside > 0
          ? fmt::format("{} with NaN or infinity", with_commas(found.nonfinite_outside))
          : fmt::format("relative L2 error {:.2g}", found.relative_error());
  return fmt::format("{}; {}; {}", how_many(found.outside, found.count, tolerance), worst, overall);
}

std::string fingerprint(const Values& tensor) {
  const TensorView& view = tensor.view;
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_64bits_reset(&state);
  constexpr int64_t kBlock = 1 << 14;
  std::vector<std::byte> block(kBlock * size_of(view.dtype));
  for (int64_t first = 0; first < view.numel(); first += kBlock) {
    const auto bytes =
        std::span(block).first(std::min(kBlock, view.numel() - first) * size_of(view.dtype));
    to_bytes(view, bytes, first);
    XXH3_64bits_update(&state, bytes.data(), bytes.size());
  }
  return fmt::format("{} {} with checksum {:016x}", tensor.dtype, tensor.shape,
                     XXH3_64bits_digest(&state));
}

std::vector<std::string> odd_ones_out(const std::vector<std::string>& fingerprints,
                                      const std::vector<int>& ranks) {
  std::map<std::string, std::vector<int>> holders;
  for (size_t i = 0; i < ranks.size(); ++i) holders[fingerprints.at(i)].push_back(ranks[i]);
  // Where no value has the most holders, the lowest rank's serves as the usual one.
  const auto usual = std::ranges::max_element(
      fingerprints, {}, [&](const std::string& value) { return holders[value].size(); });
  const auto hold = [&](const std::string& value) {
    const auto& those = holders[value];
    return those.size() == 1 ? fmt::format("rank {} holds {}", those.front(), value)
                             : fmt::format("ranks {} hold {}", those, value);
  };
  std::vector<std::string> failures;
  for (size_t i = 0; i < ranks.size(); ++i) {
    const std::string& value = fingerprints[i];
    if (value == *usual || holders[value].front() != ranks[i]) continue;
    failures.push_back(fmt::format("{}, but {}", hold(value), hold(*usual)));
  }
  return failures;
}

std::string listed(const std::vector<std::string>& failures) {
  if (failures.size() == 1) return printable(failures.front());
  std::string text = counted(std::ssize(failures), "difference") + (failures.empty() ? "" : ":");
  for (const auto& failure : failures) text += "\n  " + printable(failure);
  return text;
}

}  // namespace rankwise::test
