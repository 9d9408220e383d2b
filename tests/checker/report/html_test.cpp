#include "checker/report/html.h"

#include <gtest/gtest.h>

#include <cmath>

#include "support/scratch.h"

namespace rankwise {
namespace {

Report diverged_at(const std::string& name, double error) {
  return {.verdict = Verdict::Diverged,
          .checked = 3,
          .findings =
              {{.step = 1, .kind = Kind::Gradient, .name = name, .error = error, .detail = name}},
          .notes = {name},
          .measurements = {{1, Kind::Weight, "exact", 0, 0, true},
                           {1, Kind::Loss, "close", 1e-8, 1e-6, true},
                           {1, Kind::Gradient, name, error, 1e-6, false}},
          .error_map = ErrorMap{{4, 6}, 2, 2, {0, 0, error / 2, error}}};
}

/// The height of each circle in the chart; SVG counts from the top.
std::vector<double> heights(const std::string& page) {
  std::vector<double> found;
  for (size_t at = 0; (at = page.find("cy=\"", at)) != std::string::npos;) {
    found.push_back(std::stod(page.substr(at += 4, 10)));
  }
  return found;
}

TEST(Html, DrawsLargerErrorsHigherAndRingsTheRoot) {
  const auto y = heights(to_html({{"run", diverged_at("w", 0.5)}}));
  ASSERT_EQ(y.size(), 4);
  EXPECT_GT(y[0], y[1]);
  EXPECT_GT(y[1], y[2]);
  EXPECT_EQ(y[2], y[3]);
}

TEST(Html, MapsTheErrorOntoTheTensorsIndices) {
  const auto page = to_html({{"run", diverged_at("w", 0.5)}});
  EXPECT_CONTAINS(page, R"(opacity="1.00"><title>rows 2–3, columns 3–5: 0.5<)");
  EXPECT_CONTAINS(page, R"(opacity="0.00"><title>rows 0–1, columns 0–2: 0<)");
}

TEST(Html, AnErrorThatIsNotFiniteIsStillDrawn) {
  for (const double error : {NAN, INFINITY}) {
    const auto page = to_html({{"run", diverged_at("w", error)}});
    const auto y = heights(page);
    EXPECT_LT(y.at(2), y.at(1));
    EXPECT_CONTAINS(page, "violet is NaN or infinite");
  }
}

TEST(Html, NamesAndTitlesStayText) {
  const std::string name = "</title><img src=x onerror='go()'>\"\x1b\xff";
  const auto page = to_html({{name, diverged_at(name, 0.5)}});
  for (const char* raw : {"<img", "'go()'", "\x1b", "\xff"}) {
    EXPECT_EQ(page.find(raw), std::string::npos) << raw;
  }
  EXPECT_CONTAINS(page, "&#60;/title&#62;&#60;img src=x");
}

TEST(Html, OfSeveralReportsOnlyTheEqualOnesAreFolded) {
  const auto page = to_html({{"dp=2", {.verdict = Verdict::Equal}}, {"tp=2", diverged_at("w", 1)}});
  EXPECT_CONTAINS(page, R"(<details><summary><h2><span class="equal">equal</span> dp=2)");
  EXPECT_CONTAINS(page,
                  R"(<details open><summary><h2><span class="diverged">diverged</span> tp=2)");
}

}  // namespace
}  // namespace rankwise
