#include "common/numeric/compare.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <gtest/gtest.h>
#include <hwy/highway.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <map>
#include <random>

#include "common/numeric/convert.h"
#include "support/scratch.h"

namespace rankwise {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInf = std::numeric_limits<double>::infinity();

const std::map<at::ScalarType, DType> kFloats = {{at::kDouble, DType::Float64},
                                                 {at::kFloat, DType::Float32},
                                                 {at::kBFloat16, DType::BFloat16},
                                                 {at::kHalf, DType::Float16},
                                                 {at::kFloat8_e4m3fn, DType::Float8E4M3},
                                                 {at::kFloat8_e5m2, DType::Float8E5M2},
                                                 {at::kFloat8_e4m3fnuz, DType::Float8E4M3Fnuz},
                                                 {at::kFloat8_e5m2fnuz, DType::Float8E5M2Fnuz},
                                                 {at::kFloat8_e8m0fnu, DType::Float8E8M0}};
const std::map<at::ScalarType, DType> kIntegers = {
    {at::kLong, DType::Int64}, {at::kInt, DType::Int32},  {at::kShort, DType::Int16},
    {at::kChar, DType::Int8},  {at::kByte, DType::UInt8}, {at::kBool, DType::Bool}};

TensorView view(const at::Tensor& tensor) {
  const auto type = tensor.scalar_type();
  return {static_cast<const std::byte*>(tensor.const_data_ptr()),
          (kFloats.contains(type) ? kFloats : kIntegers).at(type), tensor.sizes().vec(),
          tensor.strides().vec(), std::make_shared<at::Tensor>(tensor)};
}

TensorView doubles(const std::vector<double>& values) {
  return view_of_doubles(values, {std::ssize(values)});
}

/// Runs each test once for every instruction set that this machine has.
class Kernel : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }
  template <typename T>
  T one_of(const std::vector<T>& choices) {
    return choices[below(std::ssize(choices))];
  }
  at::Tensor normal(at::IntArrayRef shape) { return at::randn(shape, generator_, at::kDouble); }

  at::ScalarType any_type() {
    const auto& types = below(5) == 0 ? kIntegers : kFloats;
    return std::next(types.begin(), below(std::ssize(types)))->first;
  }

  /// The same values, with dimensions in another order in memory and gaps between elements.
  at::Tensor scattered(const at::Tensor& values) {
    if (values.dim() == 0 || below(3) == 0) return values;
    const int64_t first = below(values.dim());
    const int64_t step = 1 + below(2);
    auto sizes = values.transpose(first, -1).sizes().vec();
    const int64_t length = sizes.back();
    sizes.back() = length * step + below(3);
    const auto room = at::empty(sizes, values.options());
    return room.slice(-1, 0, length * step, step).transpose(first, -1).copy_(values);
  }

  void sprinkle_specials(const at::Tensor& a, const at::Tensor& b) {
    for (int64_t left = a.numel() > 0 ? below(4) : 0; left > 0; --left) {
      const int64_t at = below(a.numel());
      const std::vector<double> specials = {kNan, kInf, -kInf, 0, -0.0, 5e-324, 1e-41, 1e-7, 1e300};
      const double special = one_of(specials);
      a.view(-1)[at] = special;
      if (below(3) > 0) b.view(-1)[at] = below(2) == 0 ? special : one_of(specials);
    }
  }

  std::mt19937_64 random_{7};
  at::Generator generator_ = at::detail::createCPUGenerator(7);
};

std::vector<int64_t> supported_targets() {
  std::vector<int64_t> targets;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) targets.push_back(target);
  return targets;
}

INSTANTIATE_TEST_SUITE_P(Targets, Kernel, testing::ValuesIn(supported_targets()),
                         [](const auto& info) { return hwy::TargetName(info.param); });

TEST_P(Kernel, AgreesWithTorchOnAnyDtypesShapesStridesAndSpecialValues) {
  const std::vector<Shape> shapes = {{}, {0}, {3, 0}, {1}, {7}, {5, 13}, {2049}, {3, 40, 37}};
  for (int trial = 0; trial < 1500; ++trial) {
    SCOPED_TRACE(trial);
    const Shape shape = one_of(shapes);
    const auto type = any_type();
    const auto other_type = below(3) == 0 ? any_type() : type;
    auto reference = normal(shape) * one_of<double>({1, 20, 1e-6, 1e-39});
    auto candidate = reference * (1 + normal(shape) * one_of<double>({0, 1e-7, 1e-3, 0.1}));
    if (at::isFloatingType(type) && at::isFloatingType(other_type)) {
      below(2) == 0 ? sprinkle_specials(candidate, reference)
                    : sprinkle_specials(reference, candidate);
    }
    reference = scattered(reference.to(type));
    candidate = scattered(candidate.to(other_type));
    const Tolerance tolerance{one_of<double>({0, 1e-7, 1e-3, 0.125}),
                              one_of<double>({0, 1e-40, 1e-5, 1}), below(2) == 0};

    const Comparison found = compare(view(candidate), view(reference), tolerance);

    const auto c = candidate.to(at::kDouble);
    const auto r = reference.to(at::kDouble);
    const auto outside = ~at::isclose(c, r, tolerance.rtol, tolerance.atol, tolerance.equal_nan);
    const auto finite = c.isfinite() & r.isfinite();
    ASSERT_EQ(found.count, c.numel());
    ASSERT_EQ(found.outside, outside.sum().item<int64_t>());
    ASSERT_EQ(found.nonfinite_outside, (outside & ~finite).sum().item<int64_t>());
    ASSERT_EQ(found.candidate_nonfinite, (~c.isfinite()).sum().item<int64_t>());
    ASSERT_EQ(found.reference_nonfinite, (~r.isfinite()).sum().item<int64_t>());
    const auto norm = r.masked_select(finite).norm().item<double>();
    if (std::isfinite(norm)) {
      ASSERT_NEAR(found.reference_norm(), norm, 1e-13 * norm + 1e-300);
    }
    const auto distance = (c - r).masked_select(finite).norm().item<double>();
    if (std::isfinite(distance) && found.nonfinite_outside == 0) {
      ASSERT_NEAR(found.distance(), distance, 1e-13 * distance + 1e-300);
    }
    ASSERT_EQ(found.worst.has_value(), found.outside > 0);
    if (!found.worst) continue;
    auto apart = at::where(outside, at::where(finite, (c - r).abs(), kInf), -1.0);
    ASSERT_EQ(found.worst->difference, apart.max().item<double>());
    for (const int64_t i : found.worst->index) apart = apart[i];
    ASSERT_EQ(found.worst->difference, apart.item<double>());
  }
}

TEST_P(Kernel, ReadsEveryBitPatternOfTheSmallFloatsAsTorchDoes) {
  for (const auto& [type, dtype] : kFloats) {
    if (size_of(dtype) > 2) continue;
    const auto bits = size_of(dtype) == 1 ? at::arange(256).to(at::kByte)
                                          : at::arange(-32768, 32768).to(at::kShort);
    const auto values = bits.view(type);
    const auto expected = view(values.to(at::kDouble));
    const auto widened = doubles(to_doubles(view(values)));
    EXPECT_EQ(compare(widened, expected, {.equal_nan = true}).outside, 0) << name_of(dtype);
    EXPECT_EQ(compare(view(values), expected, {.equal_nan = true}).outside, 0) << name_of(dtype);
  }
}

TEST_P(Kernel, RoundingAllowsTheNearestValueAndNotTheNext) {
  for (const auto type : {at::kFloat, at::kBFloat16, at::kHalf, at::kFloat8_e4m3fn}) {
    const auto wide = normal({20000}) * at::exp(normal({20000}) * 4 - 3).clamp_max(50);
    const auto narrow = wide.to(type);
    const auto rounding = Tolerance::rounding(DType::Float64, kFloats.at(type));
    EXPECT_EQ(compare(view(narrow), view(wide), rounding).outside, 0);
    EXPECT_EQ(compare(view(wide), view(narrow), rounding).outside, 0);

    const auto bits = narrow.itemsize() == 4   ? at::kInt
                      : narrow.itemsize() == 2 ? at::kShort
                                               : at::kChar;
    const auto next = (narrow.view(bits) + 1).view(type);
    // A value that is all but halfway between two may go to either.
    EXPECT_GT(compare(view(next), view(wide), rounding).outside, 19990);
  }
}

TEST_P(Kernel, ReadsMisalignedData) {
  for (const auto type : {at::kDouble, at::kFloat, at::kBFloat16, at::kHalf, at::kLong}) {
    const auto values = (normal({3001}) * 9).to(type);
    std::vector<std::byte> bytes(values.nbytes() + 1);
    to_bytes(view(values), std::span(bytes).subspan(1));
    const auto shifted = TensorView::contiguous(&bytes[1], view(values).dtype, {3001});
    EXPECT_TRUE(identical(shifted, view(values)));
    EXPECT_EQ(compare(shifted, view(values)).outside, 0);
    bytes.back() ^= std::byte{1};
    EXPECT_FALSE(identical(shifted, view(values)));
    EXPECT_EQ(compare(shifted, view(values)).worst->index, Shape{3000});
  }
}

TEST_P(Kernel, NormsNeitherOverflowNorVanish) {
  for (const double unit : {1e-310, 1e-200, 1e-160, 1.0, 1e160, 1e300}) {
    const auto found = compare(doubles({6 * unit, 8 * unit}), doubles({3 * unit, 4 * unit}));
    EXPECT_NEAR(found.reference_norm() / unit, 5, 1e-12);
    EXPECT_NEAR(found.candidate_norm() / unit, 10, 1e-12);
    EXPECT_NEAR(found.relative_error(), 1, 1e-12);
    EXPECT_NEAR(found.slope(), 2, 1e-12);
  }
  EXPECT_DOUBLE_EQ(compare(doubles({1, 1e-200}), doubles({1, 0})).distance(), 1e-200);
  EXPECT_DOUBLE_EQ(compare(doubles({1.5e308}), doubles({-1.5e308})).relative_error(), 2);
}

TEST(Compare, NanNeverPassesByAccident) {
  const auto found = compare(doubles({1, kNan}), doubles({1, kNan}), {.rtol = 1e9, .atol = kInf});
  EXPECT_EQ(found.outside, 1);
  EXPECT_EQ(found.distance(), kInf);
  EXPECT_EQ(found.relative_error(), kInf);
  EXPECT_EQ(compare(doubles({0}), doubles({0})).relative_error(), 0);
  EXPECT_EQ(compare(doubles({1}), doubles({0})).relative_error(), kInf);
  EXPECT_CONTAINS(error_of([] { compare(doubles({1}), doubles({2}), {.rtol = kNan}); }), "rtol");
  EXPECT_CONTAINS(error_of([] { compare(doubles({1}), doubles({1, 1})); }), "shape [1]");
}

TEST(Compare, TellsLargeIntegersApart) {
  const auto a = at::tensor({(int64_t{1} << 62) + 1, int64_t{5}});
  const auto b = at::tensor({int64_t{1} << 62, int64_t{5}});
  const auto found = compare(view(a), view(b));
  EXPECT_EQ(found.outside, 1);
  EXPECT_EQ(found.distance(), 1);
}

TEST(Compare, ScalesTheReference) {
  EXPECT_EQ(compare(doubles({3, -6, kInf}), doubles({1, -2, kInf}), {}, 3).outside, 0);
  EXPECT_EQ(compare(doubles({3, -7}), doubles({1, -2}), {}, 3).distance(), 1);
}

TEST(Compare, PiecesMergeIntoTheWhole) {
  const auto reference = at::arange(1.0, 61.0).view({6, 10});
  const auto candidate = reference * 2;
  const auto whole = compare(view(candidate), view(reference));
  Comparison merged;
  for (const Shape& origin : {Shape{0, 0}, Shape{0, 5}}) {
    merged.merge(compare(view(candidate).box(origin, {6, 5}), view(reference).box(origin, {6, 5})),
                 origin);
  }
  EXPECT_EQ(merged.outside, 60);
  EXPECT_EQ(merged.distance(), whole.distance());
  EXPECT_EQ(merged.slope(), 2);
  EXPECT_EQ(merged.worst->index, (Shape{5, 9}));
}

TEST(Compare, ALargeTensorLosesNoAccuracyOnAnyNumberOfThreads) {
  const auto reference = at::full({9'000'000}, 0.1F);
  const auto candidate = reference.clone();
  candidate[8'765'432] = 3;
  std::vector<long double> sums;
  for (const int threads : {1, 3}) {
    at::set_num_threads(threads);
    const auto found = compare(view(candidate), view(reference));
    EXPECT_NEAR(found.reference_norm(), 3000 * static_cast<double>(0.1F), 1e-11);
    EXPECT_EQ(found.worst->index, Shape{8'765'432});
    EXPECT_FALSE(identical(view(candidate), view(reference)));
    sums.push_back(found.candidate_squares);
  }
  EXPECT_EQ(sums[0], sums[1]);

  const pid_t child = fork();
  if (child == 0) _exit(static_cast<int>(compare(view(candidate), view(reference)).outside));
  int status = 0;
  waitpid(child, &status, 0);
  EXPECT_EQ(WEXITSTATUS(status), 1);
}

TEST(Identical, GoesByBits) {
  EXPECT_TRUE(identical(doubles({kNan}), doubles({kNan})));
  EXPECT_FALSE(identical(doubles({0.0}), doubles({-0.0})));
  const auto square = at::arange(9.0).view({3, 3});
  EXPECT_FALSE(identical(view(square), view(square.t())));
  EXPECT_TRUE(identical(view(square.t().contiguous()), view(square.t())));
  EXPECT_FALSE(identical(view(square), view(square.to(at::kDouble))));
}

TEST(Convert, ReadsAnyStretchInRowMajorOrder) {
  const auto columns = view(at::arange(6).view({2, 3}).t());
  std::vector<double> middle(3);
  to_doubles(columns, middle, 1);
  EXPECT_EQ(middle, (std::vector<double>{3, 1, 4}));
  EXPECT_CONTAINS(error_of([&] { to_doubles(columns, middle, 4); }), "position 4");
}

}  // namespace
}  // namespace rankwise
