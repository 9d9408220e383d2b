#include "checker/report/html.h"

#include <fmt/format.h>

#include "checker/judge/judge.h"
#include "checker/report/html_figures.h"
#include "checker/report/render.h"
#include "common/base/text.h"

namespace rankwise {
namespace {

using html::escaped;
using html::number;

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --page: #fff; --ink: #1c2128; --faint: #626b75; --line: #e3e6ea;
  --equal: #0b7a75; --diverged: #cf2a2a; --inconclusive: #9a6700 }
@media (prefers-color-scheme: dark) { :root { --page: #14171c; --ink: #e4e8ee; --faint: #9aa4af;
  --line: #2c323a; --equal: #3cc4bb; --diverged: #ff6b63; --inconclusive: #e0b040 } }
body { max-width: 980px; margin: 24px auto; padding: 0 20px; font: 15px/1.5 system-ui, sans-serif;
  color: var(--ink); background: var(--page); overflow-wrap: anywhere }
h2 { display: inline; font-size: 20px } h3 { margin: 22px 0 2px; font-size: 15px }
summary { cursor: pointer } body > details { padding: 12px 0; border-bottom: 1px solid var(--line) }
details details { margin-top: 10px } small, figcaption, th { color: var(--faint); font-size: 13px }
.equal { color: var(--equal) } .diverged { color: var(--diverged) }
.inconclusive { color: var(--inconclusive) }
.first { display: flex; flex-wrap: wrap; gap: 8px 24px; margin-top: 16px; padding: 4px 0 4px 16px;
  border-left: 4px solid var(--diverged) }
.first > div { flex: 1 1 320px } .first p { margin: 2px 0 8px } .first b { font-size: 17px }
figure { margin: 0 } .map { width: 360px } .map figcaption { margin-left: 56px }
svg { display: block; width: 100% } text { fill: var(--faint); font-size: 12px }
g { fill: currentColor } path, .root, .step { fill: none } .grid { stroke: var(--line) }
.step { stroke: var(--faint); stroke-width: .5 } .allowed { stroke: var(--faint); stroke-width: 2 }
.root { stroke: currentColor; stroke-width: 2 } .nonfinite { fill: #8250df }
table { width: 100%; margin-top: 6px; border-collapse: collapse; font-size: 13px }
th, td { padding: 2px 12px 2px 0; border-bottom: 1px solid var(--line); text-align: left;
  vertical-align: top; overflow-wrap: normal }
td:nth-child(3) { overflow-wrap: anywhere; min-width: 14em; font-family: ui-monospace, monospace }
td:nth-child(4), td:nth-child(5) { white-space: nowrap }
</style>
)";

std::string ranks_of(const Finding& finding) {
  return finding.ranks.empty() ? "" : list_ranks(finding.ranks);
}

std::string first_finding(const Report& report) {
  const Finding& root = report.findings.front();
  std::string facts = fmt::format("cause: {} · error {}, allowed {}", name_of(root.cause),
                                  number(root.error), number(root.allowed));
  if (!root.ranks.empty()) facts += " · " + ranks_of(root);
  const bool mapped = report.error_map && report.error_map->cells.size() > 1;
  return fmt::format(R"(<div class="first"><div><small>{}</small><p><b>{}</b></p>)"
                     "<small>{}</small></div>{}</div>\n",
                     root.kind == Kind::Tensor ? "First difference" : "First wrong tensor",
                     escaped(describe(root)), facts,
                     mapped ? html::heat_map(*report.error_map) : "");
}

std::string table(std::string_view summary, std::string_view more_columns, std::string_view rows) {
  return fmt::format(
      "<details><summary>{}</summary><table>\n<tr><th>step<th>kind<th>name<th>error<th>allowed{}\n"
      "{}</table></details>\n",
      summary, more_columns, rows);
}

/// The columns that findings and measurements share.
std::string cells(const auto& tensor) {
  return fmt::format("<td>{}<td>{}<td>{}<td>{}<td>{}", tensor.step, name_of(tensor.kind),
                     escaped(tensor.name), number(tensor.error), number(tensor.allowed));
}

std::string findings_table(const Report& report) {
  std::string rows;
  for (const Finding& finding : report.findings) {
    rows += fmt::format("<tr>{}<td>{}<td>{}<td>{}\n", cells(finding), name_of(finding.cause),
                        ranks_of(finding), escaped(finding.detail));
  }
  return table(counted(std::ssize(report.findings), "finding"), "<th>cause<th>ranks<th>detail",
               rows);
}

std::string measurements_table(const Report& report) {
  std::string rows;
  for (const Measurement& measurement : report.measurements) {
    rows += fmt::format("<tr{}>{}\n", measurement.passed ? "" : R"( class="diverged")",
                        cells(measurement));
  }
  return table(counted(std::ssize(report.measurements), "measurement"), "", rows);
}

std::string section(const std::string& title, const Report& report, bool open) {
  std::string page = fmt::format(
      R"(<details{}><summary><h2><span class="{}">{}</span> {}</h2> <small>· {} checked)",
      open ? " open" : "", name_of(report.verdict), name_of(report.verdict), escaped(title),
      counted(report.checked, "tensor"));
  if (report.sensitivity > 0) page += " · sensitivity " + number(report.sensitivity);
  page += "</small></summary>\n";
  if (!report.findings.empty()) page += first_finding(report);
  if (!report.measurements.empty()) {
    page += fmt::format(
        "<h3>Relative error of every tensor, in order</h3><figure><figcaption>"
        R"(<span class="equal">●</span> passed &ensp; <span class="diverged">●</span> wrong &ensp; )"
        R"(<span class="diverged">◉</span> first wrong &ensp; ▬ allowed</figcaption>{}</figure>)"
        "\n",
        html::error_chart(report));
  }
  if (!report.notes.empty()) {
    page += "<h3>Notes</h3><ul>";
    for (const auto& note : report.notes) page += "<li>" + escaped(note);
    page += "</ul>\n";
  }
  if (!report.findings.empty()) page += findings_table(report);
  // A sweep has hundreds of folded reports, whose charts say the same.
  if (open && !report.measurements.empty()) page += measurements_table(report);
  return page + "</details>\n";
}

}  // namespace

std::string to_html(const std::vector<std::pair<std::string, Report>>& titled_reports) {
  std::string page(kHead);
  page += "<title>Rankwise report</title>\n";
  for (const auto& [title, report] : titled_reports) {
    page += section(title, report, titled_reports.size() == 1 || report.verdict != Verdict::Equal);
  }
  return page + "</html>\n";
}

}  // namespace rankwise
