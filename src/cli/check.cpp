#include "checker/check/check.h"

#include <fmt/format.h>

#include <cctype>
#include <csignal>
#include <cstring>
#include <regex>

#include "checker/check/command_runner.h"
#include "checker/check/map_listing.h"
#include "checker/report/html.h"
#include "checker/report/render.h"
#include "cli/commands.h"
#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/output_file.h"

namespace rankwise::cli {
namespace {

void read_steps(const std::string& text, check::CheckOptions& options) {
  std::smatch match;
  if (std::regex_match(text, match, std::regex(R"((?:(\d{1,9}):)?(\d{1,9}))"))) {
    options.first_step = match[1].matched ? std::stoi(match[1]) : 1;
    options.last_step = std::stoi(match[2]);
    if (options.first_step >= 1 && options.first_step <= options.last_step) return;
  }
  fail(
      "cannot read --steps {}: give a count, such as 3, or a window, such as 50:52; steps count "
      "from 1",
      printable(text));
}

/// As a shell splits them, with quotes and backslashes, but nothing is expanded.
std::vector<std::string> words_of(const std::string& command) {
  std::vector<std::string> words;
  bool in_word = false;
  char quote = 0;
  for (size_t i = 0; i < command.size(); ++i) {
    const char letter = command[i];
    if (quote == 0 && std::isspace(static_cast<unsigned char>(letter)) != 0) {
      in_word = false;
      continue;
    }
    if (!std::exchange(in_word, true)) words.emplace_back();
    const char next = i + 1 < command.size() ? command[i + 1] : '\0';
    const bool escapes = letter == '\\' && next != 0 &&
                         (quote == 0 || (quote == '"' && std::strchr("\"\\$`", next) != nullptr));
    if (escapes) {
      words.back() += command[++i];
    } else if (letter == quote || (quote == 0 && (letter == '"' || letter == '\''))) {
      quote = letter == quote ? '\0' : letter;
    } else {
      words.back() += letter;
    }
  }
  if (quote != 0) fail("--reference {} has a quote that is not closed", printable(command));
  return words;
}

/// Dies of a signal that has come, as a shell expects, once all has been cleaned up.
Report check_unless_interrupted(const CheckArguments& arguments,
                                const check::CheckOptions& options) {
  const auto die_if_interrupted = [] {
    if (const int signal = check::InterruptGuard::caught()) std::raise(signal);
  };
  Report report;
  try {
    const check::InterruptGuard guard;
    const check::Workspace workspace(arguments.keep);
    check::CommandRunner runner(workspace, arguments.command, words_of(arguments.reference),
                                check::Seconds(arguments.timeout));
    report = check::check(options, workspace, runner);
  } catch (const std::exception&) {
    die_if_interrupted();
    throw;
  }
  die_if_interrupted();
  return report;
}

void write_page(const CheckArguments& arguments, const Report& report) {
  if (arguments.html.empty()) return;
  write_file(arguments.html,
             to_html({{fmt::format("{}", fmt::join(arguments.command, " ")), report}}),
             Durability::Cached);
}

/// The finding is that of `explain`, with the fields that any finding of a check has.
int report_hang(const CheckArguments& arguments, const collective_log::Explanation& explanation) {
  Report report{.verdict = Verdict::Diverged, .notes = explanation.logs->notes};
  report.notes.insert(report.notes.begin(), explanation.fault->detail);
  auto finding = to_json(explanation)["findings"][0];
  const auto first = finding["calls"][0];
  finding.update(
      {{"step", 0}, {"kind", "collective"}, {"name", first["op"]}, {"where", first["where"]}});
  auto fields = to_json(report);
  fields["findings"].push_back(finding);
  fmt::print("{}",
             arguments.json ? fields.dump() + "\n" : render_text(explanation, Palette(stdout)));
  write_page(arguments, report);
  return kFault;
}

}  // namespace

int run_check(const CheckArguments& arguments) {
  check::CheckOptions options{.rules = {arguments.ignore, arguments.rename, arguments.place},
                              .accepted = arguments.accept};
  read_steps(arguments.steps, options);
  if (arguments.precision == "wide") options.precision = check::Precision::Wide;
  if (arguments.precision == "own") options.precision = check::Precision::Own;
  options.progress = [palette = Palette(stderr)](const std::string& text) {
    fmt::print(stderr, "{}\n", palette.faint("rankwise: " + text));
  };
  for (const std::string& file : arguments.adaptors)
    options.adaptors.push_back(std::filesystem::absolute(file));
  nlohmann::ordered_json map;
  if (arguments.map) options.show_map = [&](const auto& found) { map = check::list_map(found); };
  Report report;
  try {
    report = check_unless_interrupted(arguments, options);
  } catch (const check::Hang& hang) {
    return report_hang(arguments, *hang.explanation);
  }
  if (arguments.json) {
    auto fields = to_json(report);
    if (arguments.map) fields["map"] = map;
    fmt::print("{}\n", fields.dump());
  } else {
    fmt::print("{}{}", arguments.map ? check::listing_to_text(map) : "",
               to_text(report, Palette(stdout)));
  }
  write_page(arguments, report);
  return exit_code(report.verdict);
}

}  // namespace rankwise::cli
