#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "checker/judge/judge.h"
#include "checker/judge/subject.h"
#include "checker/report/render.h"

namespace rankwise {
namespace {

std::string_view noun_of(Kind kind) {
  switch (kind) {
    case Kind::GradNorm:
      return "norm";
    case Kind::State:
      return "optimizer state";
    default:
      return name_of(kind);
  }
}

std::string headline(const Report& report, const Palette& palette) {
  const std::string_view word = name_of(report.verdict);
  std::string line = report.verdict == Verdict::Equal      ? palette.good(word)
                     : report.verdict == Verdict::Diverged ? palette.bad(word)
                                                           : palette.unsure(word);
  line += fmt::format(": {} checked", counted(report.checked, "tensor"));
  if (report.steps.empty()) return line + "\n";
  const auto bluntest = std::ranges::max(report.steps, {}, &StepSensitivity::sensitivity);
  const int first = report.steps.front().step;
  const int last = report.steps.back().step;
  const bool is_part = report.run_went_on && report.verdict != Verdict::Diverged;
  const std::string scope = first == 1 && !is_part ? counted(std::ssize(report.steps), "step")
                            : first == last        ? fmt::format("step {}", first)
                                                   : fmt::format("steps {} to {}", first, last);
  line += fmt::format(" in {}{}", scope, is_part ? " of a run that went on" : "");
  if (std::ranges::all_of(report.measurements, [](auto& m) { return m.allowed == 0; }) &&
      report.sensitivity == 0) {
    return line + (report.verdict == Verdict::Equal ? ", bit for bit\n" : ", allowing no error\n");
  }
  line += fmt::format(", sensitivity {:.1e}", report.sensitivity);
  if (bluntest.sensitivity > 4 * report.sensitivity) {
    line += fmt::format(" ({:.1e} in step {})", bluntest.sensitivity, bluntest.step);
  }
  return line + "\n";
}

std::string root_and_consequences(const std::vector<Finding>& findings, const Palette& palette) {
  const Finding& root = findings.front();
  std::vector<std::string> names;
  if (root.cause != Cause::Unknown || root.mistake.empty())
    names.push_back(fmt::format("cause: {}", name_of(root.cause)));
  if (!root.mistake.empty()) names.push_back("mistake: " + root.mistake);
  std::string text =
      fmt::format("\n  {}\n  {}", palette.bold(printable(describe(root))), fmt::join(names, ", "));
  if (!root.where.empty()) text += ", at " + printable(root.where);
  if (!root.ranks.empty()) text += ", on " + list_ranks(root.ranks);
  if (root.cause == Cause::ReplicasDiffer && root.error <= root.allowed) {
    text += fmt::format("; error {:.2g}, and replicas must have the same bits", root.error);
  } else if (std::isfinite(root.error)) {
    text += fmt::format("; error {:.2g}, allowed {:.2g}", root.error, root.allowed);
  }
  text += "\n";
  if (findings.size() == 1) return text;

  std::map<Kind, int64_t> counts;
  for (size_t i = 1; i < findings.size(); ++i) ++counts[findings[i].kind];
  std::vector<std::string> parts;
  parts.reserve(counts.size());
  for (const auto& [kind, count] : counts) {
    const bool is_losses = kind == Kind::Loss && count > 1;
    parts.push_back(is_losses ? fmt::format("{} losses", count) : counted(count, noun_of(kind)));
  }
  const std::string rest =
      fmt::format("{} after it: {}",
                  findings.size() == 2 ? "1 more differs"
                                       : with_commas(std::ssize(findings) - 1) + " more differ",
                  fmt::join(parts, ", "));
  return text + "  " + palette.faint(rest) + "\n";
}

std::string grouped_by_cause(const std::vector<Finding>& findings, const Palette& palette) {
  std::string text;
  std::set<Cause> shown;
  for (const Finding& leader : findings) {
    if (!shown.insert(leader.cause).second) continue;
    const auto count = std::ranges::count(findings, leader.cause, &Finding::cause);
    const std::string_view title =
        leader.cause == Cause::Unknown ? "values" : name_of(leader.cause);
    text += fmt::format("\n{} ({})\n", palette.bold(title), counted(count, "tensor"));
    for (const Finding& finding : findings) {
      if (finding.cause != leader.cause) continue;
      text += "  " + printable(describe(finding));
      if (std::isfinite(finding.error) && finding.error > 0) {
        text += palette.faint(fmt::format("  (error {:.2g})", finding.error));
      }
      text += "\n";
    }
  }
  return text;
}

std::string unchecked_by_reason(const std::vector<Unchecked>& unchecked, const Palette& palette) {
  constexpr size_t kMostNames = 3;
  std::map<std::string, std::vector<std::string>> names_by_reason;
  for (const auto& [name, why] : unchecked) names_by_reason[why].push_back(printable(name));
  std::string text;
  for (const auto& [why, names] : names_by_reason) {
    const size_t shown = std::min(names.size(), kMostNames);
    text +=
        fmt::format("  {} {}{}: {}\n", palette.faint("unchecked:"),
                    fmt::join(names.begin(), names.begin() + shown, ", "),
                    shown < names.size() ? fmt::format(" and {} more", names.size() - shown) : "",
                    printable(why));
  }
  return text;
}

}  // namespace

std::string describe(const Finding& finding) {
  const std::string when = finding.kind == Kind::Tensor ? ""
                           : finding.step == 0          ? "before step 1: "
                                                        : fmt::format("step {}: ", finding.step);
  return fmt::format("{}{} {}", when, subject_of(finding), finding.detail);
}

std::string to_text(const Report& report, const Palette& palette) {
  std::string text = headline(report, palette);
  if (!report.findings.empty()) {
    text += report.findings.front().kind == Kind::Tensor
                ? grouped_by_cause(report.findings, palette)
                : root_and_consequences(report.findings, palette);
    if (!report.notes.empty()) text += "\n";
  }
  for (const std::string& note : report.notes) {
    text += fmt::format("  {} {}\n", palette.faint("note:"), printable(note));
  }
  text += unchecked_by_reason(report.unchecked, palette);
  return text;
}

int exit_code(Verdict verdict) {
  return verdict == Verdict::Equal ? 0 : verdict == Verdict::Diverged ? 1 : 3;
}

}  // namespace rankwise
