#include "checker/judge/checker.h"

#include <gtest/gtest.h>

#include <cmath>

#include "checker/report/render.h"
#include "support/tensors.h"

namespace rankwise::test {
namespace {

const Subject kGradient{1, Kind::Gradient, "w"};
const TensorView kExact = normal({12, 12}, 1);
const TensorView kReference = fp32(kExact);
const TensorView kOther = normal({12, 12}, 2);

Report check(const ShardedTensor& candidate) {
  Checker checker({.degrees = {{"the number of ranks", 4}}});
  checker.within_noise(kGradient, candidate, kReference, kExact);
  return checker.report();
}

Finding root(const ShardedTensor& candidate) {
  const Report report = check(candidate);
  EXPECT_EQ(report.verdict, Verdict::Diverged);
  return report.findings.at(0);
}

Finding root(const TensorView& candidate) { return root(ShardedTensor::of(candidate)); }

TEST(Checker, PassesShardsReplicasAndEmptyPieces) {
  const Placement placement{.splits = {{{5, 1}, 0, 1, 3}, {{2, 5}, 1}}};
  const Report report = check(placed(mix(1, kExact, 3e-8, kOther), placement, 20));
  EXPECT_EQ(report.verdict, Verdict::Equal);
  EXPECT_EQ(report.checked, 1);
  EXPECT_NEAR(report.sensitivity, 4 * std::ldexp(1, -24), 1e-9);
}

TEST(Checker, SumsPartialTermsOfATensorOfManyBlocks) {
  const TensorView calibration = normal({3, 70001}, 3);
  Checker checker({});
  const auto terms = on_ranks({times(0.25, calibration), times(0.75, calibration)}, true);
  checker.within_noise(kGradient, terms, fp32(calibration), calibration);
  EXPECT_FALSE(checker.diverged());
  checker.within_noise(kGradient, terms, times(2, calibration), times(2, calibration));
  EXPECT_EQ(checker.report().findings.at(0).factor, 0.5);
}

TEST(Checker, NamesTheRankThatHoldsTheError) {
  const auto wrong = fp32(kExact, [](double x, int64_t i) { return i == 80 ? x + 1e-4 : x; });
  const Report report = check(placed(wrong, {.splits = {{{4, 1}, 0}}}, 4));
  EXPECT_EQ(report.findings.at(0).ranks, std::vector{2});
  EXPECT_EQ(report.findings.at(0).cause, Cause::Unknown);
  const auto& cells = report.error_map.value().cells;
  EXPECT_EQ(std::ranges::max_element(cells) - cells.begin(), 80);
}

TEST(Checker, PrintsEnoughDigitsToTellTwoNumbersApart) {
  const auto detail = [](double ours, double theirs) {
    return judge({}, ShardedTensor::of(view_of_doubles({ours}, {1})),
                 view_of_doubles({theirs}, {1}), {})
        .finding.value()
        .detail;
  };
  EXPECT_EQ(detail(1e12 + 1, 1e12), "is 1000000000001 where the reference is 1000000000000");
  EXPECT_EQ(detail(0.1, 0.7), "is 0.1 where the reference is 0.7");
}

TEST(Checker, FindsAGapAndAWrongShape) {
  EXPECT_EQ(root(placed(kReference, {.splits = {{{4, 1}, 0}}}, 3)).cause, Cause::Missing);
  const Finding cut = root(kReference.box({0, 0}, {10, 12}));
  EXPECT_EQ(cut.cause, Cause::WrongShape);
  EXPECT_NE(cut.detail.find("padded or cut"), std::string::npos);
}

TEST(Checker, MatchesAScaleToADegree) {
  const Finding quarter = root(times(0.25, kExact));
  EXPECT_EQ(quarter.factor, 0.25);
  EXPECT_EQ(quarter.detail, "is 1/4 of the reference, and 4 is the number of ranks");
  EXPECT_NEAR(root(times(1 + 3e-6, kExact)).factor.value(), 1 + 3e-6, 1e-7);
}

TEST(Checker, TellsUnreducedReplicasFromOthersThatDiffer) {
  const auto a = mix(0.5, kExact, 0.3, kOther);
  const auto b = mix(0.5, kExact, -0.3, kOther);
  EXPECT_EQ(
      root(on_ranks({a, b})).detail,
      "differs between ranks 0 and 1, and their sum is the reference: a reduction is missing");
  EXPECT_EQ(root(on_ranks({a, b, a, b})).cause, Cause::Unreduced);
  EXPECT_EQ(root(on_ranks({times(2, a), times(2, b)})).cause, Cause::Unreduced);
  EXPECT_EQ(root(on_ranks({times(0.3, kExact), kReference})).cause, Cause::ReplicasDiffer);
  EXPECT_EQ(root(on_ranks({kReference, mix(1, kExact, 3e-8, kOther)})).cause,
            Cause::ReplicasDiffer);
}

TEST(Checker, FindsReorderedValues) {
  const std::vector<double> values = to_doubles(mix(1, kExact, 3e-8, kOther));
  const auto from = [&](auto position) {
    return fp32(kExact, [&](double, int64_t i) { return values[position(i / 12, i % 12)]; });
  };
  EXPECT_EQ(root(from([](auto row, auto column) { return column * 12 + row; })).cause,
            Cause::Transposed);
  EXPECT_EQ(root(from([](auto row, auto column) { return row * 12 + (column + 4) % 12; })).detail,
            "has the reference's 3 blocks of 4 along dimension 1 in the order 1, 2, 0");
  std::vector<double> shuffled = to_doubles(kReference);
  std::shuffle(shuffled.begin(), shuffled.end(), std::mt19937(0));
  EXPECT_EQ(root(fp32(view_of_doubles(shuffled, {12, 12}))).cause, Cause::Permuted);
  EXPECT_EQ(root(fp32(kOther)).cause, Cause::Unknown);
}

TEST(Checker, FindsLostPrecisionAndNaN) {
  const auto coarse = fp32(kExact, [](double x, int64_t) { return rounded(x, DType::BFloat16); });
  EXPECT_EQ(root(coarse).detail, "has been rounded to bf16");
  const auto spoiled = fp32(kExact, [](double x, int64_t i) { return i == 7 ? NAN : x; });
  EXPECT_EQ(root(spoiled).cause, Cause::Nonfinite);
  EXPECT_EQ(root(on_ranks({kReference, spoiled})).cause, Cause::Nonfinite);

  Checker both({});
  both.within_noise(kGradient, ShardedTensor::of(spoiled), spoiled, kExact);
  EXPECT_EQ(both.report().verdict, Verdict::Inconclusive);
}

TEST(Checker, JudgesAnUpdateByItsReplay) {
  const auto update = [](double rate) {
    Checker checker({});
    checker.replayed({1, Kind::Update, "w"}, ShardedTensor::of(mix(1, kReference, rate, kOther)),
                     mix(1, kReference, 1e-3, kOther), kReference);
    return checker.report();
  };
  EXPECT_EQ(update(1.00001e-3).verdict, Verdict::Equal);
  EXPECT_EQ(update(0).findings.at(0).cause, Cause::NotUpdated);
  EXPECT_EQ(update(2e-3).findings.at(0).factor, 2);
}

TEST(Checker, NeverSaysEqualWhenBluntOrEmpty) {
  EXPECT_EQ(Checker({}).report().verdict, Verdict::Inconclusive);
  for (const double noise : {0.1, 10.0}) {
    Checker checker({});
    checker.within_noise(kGradient, ShardedTensor::of(kReference), kReference,
                         mix(1, kExact, noise, kOther));
    EXPECT_EQ(checker.report().verdict, Verdict::Inconclusive);
  }
}

TEST(Checker, LeavesAGradientOfPureRoundingOutOfTheSensitivity) {
  Checker checker({});
  checker.within_noise(kGradient, ShardedTensor::of(kReference), kReference, kExact);
  checker.within_noise(kGradient, ShardedTensor::of(times(1e-9, kOther)), times(1e-9, kExact),
                       times(1e-18, kExact));
  EXPECT_EQ(checker.report().verdict, Verdict::Equal);
  EXPECT_EQ(checker.report().steps.at(0).below_noise, 1);
}

TEST(Checker, ScalesTheNoiseOfAnFp32CalibrationForAnFp64Run) {
  std::vector<double> values = to_doubles(kExact);
  Checker checker({.precision = DType::Float64});
  checker.within_noise(kGradient, ShardedTensor::of(kExact), kExact, kReference);
  EXPECT_LT(checker.report().sensitivity, 1e-15);
  values[0] += 1e-12;
  checker.within_noise(kGradient, ShardedTensor::of(view_of_doubles(values, {12, 12})), kExact,
                       kReference);
  EXPECT_TRUE(checker.diverged());
}

TEST(Render, LeadsWithTheRootAndSurvivesJson) {
  Checker checker({});
  checker.within_noise({1, Kind::Gradient, "w\x1b\xff"}, ShardedTensor::of(times(2, kExact)),
                       kReference, kExact);
  checker.missing({1, Kind::Update, "v"});
  checker.note("a note");
  const Report report = checker.report();
  const std::string text = to_text(report);
  EXPECT_NE(text.find("step 1: the gradient of w\\x1b\\xff is 2 times"), std::string::npos) << text;
  EXPECT_NE(text.find("1 more differs after it: 1 update"), std::string::npos) << text;

  const auto json = to_full_json(report);
  EXPECT_EQ(json["findings"][1]["error"], "inf");
  EXPECT_EQ(to_full_json(report_from_json(nlohmann::ordered_json::parse(json.dump()))), json);
  EXPECT_EQ(exit_code(report.verdict), 1);
}

}  // namespace
}  // namespace rankwise::test
