#include "engine/testing/values.h"

#include <ATen/ATen.h>
#include <xxhash.h>

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/numeric/convert.h"
#include "engine/tensors/tensor_view.h"

namespace rankwise::test {
namespace {

std::pair<double, double> default_rtol_and_atol(at::ScalarType type) {
  switch (c10::toRealValueType(type)) {
    case at::kDouble:
      return {1e-7, 1e-7};
    case at::kFloat:
      return {1.3e-6, 1e-5};
    case at::kHalf:
      return {1e-3, 1e-5};
    case at::kBFloat16:
      return {1.6e-2, 1e-5};
    default:
      return {0, 0};
  }
}

/// A strided tensor whose values are in memory.
at::Tensor dense(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided) return tensor.detach().to_dense();
  if (tensor._is_zerotensor()) return at::zeros(tensor.sizes(), tensor.options());
  const bool stored = tensor.has_storage() && tensor.storage().data() != nullptr;
  if (tensor.numel() > 0 && !stored) {
    fail(
        "a tensor of shape {} holds no values: it is fake, on the meta device or inside vmap, or "
        "its storage was freed, as FSDP does between steps",
        tensor.sizes().vec());
  }
  return tensor.detach();
}

/// Complex numbers become pairs, and the rarer fp8 types are widened.
TensorView readable(at::Tensor tensor) {
  if (tensor.is_complex()) tensor = at::view_as_real(tensor.resolve_conj());
  const auto type = tensor.scalar_type();
  const bool known_fp8 = type == at::kFloat8_e4m3fn || type == at::kFloat8_e5m2;
  return view_of(c10::isFloat8Type(type) && !known_fp8 ? tensor.to(at::kFloat) : tensor);
}

std::string how_many(int64_t outside, int64_t count, const Tolerance& tolerance) {
  const auto rule =
      tolerance.rtol == 0 && tolerance.atol == 0
          ? std::string()
          : fmt::format(" by more than rtol={:g}, atol={:g}", tolerance.rtol, tolerance.atol);
  return fmt::format("{} of {} differ{}{}", with_commas(outside), counted(count, "element"),
                     outside == 1 ? "s" : "", rule);
}

std::string element(const at::Tensor& tensor, const Shape& index) {
  at::Tensor one = tensor;
  for (const int64_t i : index) one = one[i];
  const at::Scalar value = one.item();
  if (value.isComplex()) {
    return fmt::format("{}{:+}j", value.toComplexDouble().real(), value.toComplexDouble().imag());
  }
  if (tensor.scalar_type() == at::kUInt64) return fmt::format("{}", value.toUInt64());
  if (!value.isFloatingPoint()) return fmt::format("{}", value.toLong());
  if (tensor.scalar_type() == at::kDouble) return fmt::format("{}", value.toDouble());
  return fmt::format("{}", static_cast<float>(value.toDouble()));
}

std::string worst_at(const Shape& index, const at::Tensor& actual, const at::Tensor& expected) {
  return fmt::format("{}{} instead of {}", index.empty() ? "" : fmt::format("worst at {}: ", index),
                     element(actual, index), element(expected, index));
}

/// The rule applies to the modulus, which the kernel does not know.
std::optional<std::string> complex_mismatch(const at::Tensor& actual, const at::Tensor& expected,
                                            const Tolerance& tolerance) {
  const auto a = actual.to(at::kCPU, at::kComplexDouble);
  const auto b = expected.to(at::kCPU, at::kComplexDouble);
  const auto agree = at::isclose(a, b, tolerance.rtol, tolerance.atol, tolerance.equal_nan);
  const auto outside = a.numel() - agree.sum().item<int64_t>();
  if (outside == 0) return std::nullopt;
  auto flat = (a - b).abs().masked_fill(agree, -1).argmax().item<int64_t>();
  Shape index(a.dim());
  for (auto dim = a.dim(); dim-- > 0; flat /= a.size(dim)) index[dim] = flat % a.size(dim);
  return how_many(outside, a.numel(), tolerance) + "; " + worst_at(index, a, b);
}

}  // namespace

Tolerance tolerance_for(at::ScalarType a, at::ScalarType b, std::optional<double> rtol,
                        std::optional<double> atol, bool equal_nan) {
  if (rtol.has_value() != atol.has_value()) {
    fail("only {} is given: give both rtol and atol, or neither", rtol ? "rtol" : "atol");
  }
  const auto [a_rtol, a_atol] = default_rtol_and_atol(a);
  const auto [b_rtol, b_atol] = default_rtol_and_atol(b);
  return {.rtol = rtol.value_or(std::max(a_rtol, b_rtol)),
          .atol = atol.value_or(std::max(a_atol, b_atol)),
          .equal_nan = equal_nan};
}

std::optional<std::string> mismatch(const at::Tensor& actual, const at::Tensor& expected,
                                    const Tolerance& tolerance) {
  if (actual.sizes() != expected.sizes()) {
    return fmt::format("shape {} instead of {}", actual.sizes().vec(), expected.sizes().vec());
  }
  const auto a = dense(actual);
  const auto b = dense(expected);
  if (a.is_complex() || b.is_complex()) return complex_mismatch(a, b, tolerance);
  const Comparison found = compare(readable(a), readable(b), tolerance);
  if (found.outside == 0) return std::nullopt;
  const auto worst = worst_at(found.worst->index, a, b);
  if (actual.dim() == 0) {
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

std::string fingerprint(const at::Tensor& tensor) {
  const TensorView view = readable(dense(tensor));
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
  return fmt::format("{} {} with checksum {:016x}", c10::getDtypeNames(tensor.scalar_type()).first,
                     tensor.sizes().vec(), XXH3_64bits_digest(&state));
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
