#include "checker/report/html_figures.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "checker/report/render.h"
#include "common/base/shape.h"
#include "common/base/text.h"

namespace rankwise::html {
namespace {

constexpr double kWidth = 960;
constexpr double kLeft = 56;

std::string label(double x, double y, std::string_view anchor, std::string_view text) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor,
                     text);
}

/// Decades from `low` to `high`, with a line below them for zero and one above for NaN and
/// infinity.
class LogScale {
 public:
  static constexpr double kTop = 28;
  static constexpr double kBottom = 250;

  explicit LogScale(const std::vector<Measurement>& measurements) {
    double least = std::numeric_limits<double>::infinity();
    double most = -least;
    for (const auto& measurement : measurements) {
      for (const double value : {measurement.error, measurement.allowed}) {
        nonfinite_ |= !std::isfinite(value);
        if (!std::isfinite(value) || value <= 0) continue;
        least = std::min(least, std::log10(value));
        most = std::max(most, std::log10(value));
      }
    }
    if (least > most) return;
    low_ = static_cast<int>(std::floor(least));
    high_ = std::max(low_ + 1, static_cast<int>(std::ceil(most)));
  }

  double y(double value) const {
    if (!std::isfinite(value)) return kTop;
    return value <= 0 ? kBottom : y_of_decade(std::log10(value));
  }

  std::string grid() const {
    std::string svg = line(kBottom, "0");
    if (nonfinite_) svg += line(kTop, "NaN, ∞");
    for (int decade = high_; decade >= low_; decade -= (high_ - low_) / 10 + 1) {
      svg += line(y_of_decade(decade), decade == 0 ? "1" : fmt::format("1e{}", decade));
    }
    return svg;
  }

 private:
  double y_of_decade(double decade) const {
    const double top = kTop + (nonfinite_ ? 22 : 0);
    return top + (high_ - decade) / (high_ - low_) * (kBottom - 22 - top);
  }

  static std::string line(double y, std::string_view text) {
    return fmt::format(R"(<path class="grid" d="M{} {:.1f}H{}"/>)", kLeft, y, kWidth) +
           label(kLeft - 8, y + 4, "end", text);
  }

  int low_ = -8;
  int high_ = 0;
  bool nonfinite_ = false;
};

bool is_root(const Measurement& measurement, const Report& report) {
  if (report.findings.empty() || measurement.passed) return false;
  const Finding& root = report.findings.front();
  return measurement.step == root.step && measurement.kind == root.kind &&
         measurement.name == root.name;
}

/// An optimizer's updates and state alternate.
std::string_view phase_of(const Measurement& measurement) {
  return name_of(measurement.kind == Kind::State ? Kind::Update : measurement.kind);
}

/// Names the steps above the chart and the runs of one kind below it, where there is room.
std::string phases(const std::vector<Measurement>& measurements, double pitch) {
  std::string svg;
  const auto for_runs = [&](auto same, auto draw) {
    for (size_t begin = 0, end = 0; begin < measurements.size(); begin = end) {
      while (end < measurements.size() && same(measurements[begin], measurements[end])) ++end;
      draw(measurements[begin], kLeft + pitch * begin, pitch * (end - begin));
    }
  };
  for_runs([](const auto& a, const auto& b) { return a.step == b.step; },
           [&](const Measurement& first, double x, double width) {
             if (first.step == 0) return;
             svg += fmt::format(R"(<path class="step" d="M{:.1f} 4V{}"/>)", x, LogScale::kBottom);
             if (width > 50) svg += label(x + 6, 14, "start", fmt::format("step {}", first.step));
           });
  for_runs(
      [](const auto& a, const auto& b) { return a.step == b.step && phase_of(a) == phase_of(b); },
      [&](const Measurement& first, double x, double width) {
        const auto kind = phase_of(first);
        if (width < 6.5 * kind.size()) return;
        svg += fmt::format(R"(<path class="step" d="M{:.1f} {}h{:.1f}"/>)", x + 2,
                           LogScale::kBottom + 11, width - 4);
        svg += label(x + width / 2, LogScale::kBottom + 25, "middle", kind);
      });
  return svg;
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char letter : printable(text)) {
    if (std::string_view("&<>\"'").find(letter) == std::string_view::npos) {
      safe += letter;
    } else {
      safe += fmt::format("&#{};", static_cast<int>(letter));
    }
  }
  return safe;
}

std::string number(double value) {
  if (value != 0 && (value < 0.01 || value >= 100)) return fmt::format("{:.1e}", value);
  return fmt::format("{:.2g}", value);
}

std::string error_chart(const Report& report) {
  const auto& measurements = report.measurements;
  const LogScale scale(measurements);
  const double pitch = (kWidth - kLeft) / static_cast<double>(measurements.size());
  const double radius = std::clamp(pitch / 2, 1.6, 3.5);
  std::string allowances;
  std::string passed;
  std::string failed;  // drawn last, so that nothing hides them
  for (size_t i = 0; i < measurements.size(); ++i) {
    const Measurement& m = measurements[i];
    const double x = kLeft + pitch * (static_cast<double>(i) + 0.5);
    const double dash = std::clamp(pitch, 1.5, 24.0);
    allowances += fmt::format("M{:.1f} {:.1f}h{:.1f}", x - dash / 2, scale.y(m.allowed), dash);
    const auto at = fmt::format(R"(cx="{:.1f}" cy="{:.1f}")", x, scale.y(m.error));
    (m.passed ? passed : failed) +=
        fmt::format(R"(<circle {} r="{:.1f}"><title>{} {}: {}, allowed {}</title></circle>)", at,
                    radius, name_of(m.kind), escaped(m.name), number(m.error), number(m.allowed));
    if (is_root(m, report)) failed += fmt::format(R"(<circle class="root" {} r="9"/>)", at);
  }
  return fmt::format(
      R"(<svg viewBox="0 0 {} {}" role="img" aria-label="Error against allowance">{}{})"
      R"(<path class="allowed" d="{}"/><g class="equal">{}</g><g class="diverged">{}</g></svg>)",
      kWidth + 10, LogScale::kBottom + 32, scale.grid(), phases(measurements, pitch), allowances,
      passed, failed);
}

std::string heat_map(const ErrorMap& map) {
  const int64_t across = map.shape.empty() ? 1 : map.shape.back();
  const int64_t down = across == 0 ? 0 : element_count(map.shape) / across;
  const double width = 300;
  const double height = std::min(36.0 * map.rows, 150.0);
  double most = 0;
  for (const double cell : map.cells) most = std::isfinite(cell) ? std::max(most, cell) : most;

  const auto span = [](int64_t length, int count, int index) {
    const auto start = [&](int cell) { return (length * cell + count - 1) / count; };
    return fmt::format("{}–{}", start(index), start(index + 1) - 1);
  };
  std::string cells;
  for (int row = 0; row < map.rows; ++row) {
    for (int column = 0; column < map.columns; ++column) {
      const double cell = map.cells.at(static_cast<size_t>(row) * map.columns + column);
      const auto paint = std::isfinite(cell)
                             ? fmt::format(R"(opacity="{:.2f}")", most > 0 ? cell / most : 0)
                             : R"(class="nonfinite")";
      cells += fmt::format(
          R"(<rect x="{}" y="{}" width="1" height="1" {}><title>rows {}, columns {}: {})"
          "</title></rect>",
          column, row, paint, span(down, map.rows, row), span(across, map.columns, column),
          number(cell));
    }
  }
  std::string axes =
      label(kLeft, 12, "start", "0") + label(kLeft + width, 12, "end", with_commas(across - 1));
  if (down > 1) {
    axes += label(kLeft - 6, 28, "end", "0");
    axes += label(kLeft - 6, 17 + height, "end", with_commas(down - 1));
  }
  return fmt::format(
      R"(<figure class="map"><svg viewBox="0 0 {0} {1}" role="img" aria-label="Map of the error">)"
      R"({2}<g class="diverged" shape-rendering="crispEdges" transform="translate({3} 18) )"
      R"svg(scale({4} {5})">{6}</g><rect class="step" x="{3}" y="18" width="{7}" height="{8}"/>)svg"
      "</svg><figcaption>Where the error lies in its {9} values.<br>Full red is an error of "
      "{10}{11}."
      "</figcaption></figure>",
      kLeft + width + 1, height + 20, axes, kLeft, width / map.columns, height / map.rows, cells,
      width, height, fmt::format("{}", fmt::join(map.shape, " × ")), number(most),
      cells.find("nonfinite") == std::string::npos ? "" : "; violet is NaN or infinite");
}

}  // namespace rankwise::html
