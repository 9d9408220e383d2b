#include <fmt/format.h>

#include <filesystem>

#include "checker/diff/checkpoints.h"
#include "checker/diff/recordings.h"
#include "checker/recording/recording.h"
#include "checker/report/html.h"
#include "checker/report/render.h"
#include "cli/commands.h"
#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/output_file.h"

namespace rankwise::cli {
namespace {

Report compare_checkpoints(const DiffArguments& arguments) {
  if (!arguments.calibrate.empty()) {
    fail(
        "--calibrate applies to recordings, and {} is not one: for checkpoints, give "
        "--rtol and --atol",
        printable(arguments.reference));
  }
  return diff_checkpoints(arguments.reference, arguments.candidate,
                          {.rtol = arguments.rtol,
                           .atol = arguments.atol,
                           .exact = arguments.exact,
                           .names = {arguments.ignore, arguments.rename},
                           .place = arguments.place,
                           .map_error = !arguments.html.empty()});
}

Report compare_recordings(const DiffArguments& arguments) {
  return diff_recordings(arguments.reference, arguments.candidate,
                         {.calibrate = arguments.calibrate,
                          .rtol = arguments.exact ? 0 : arguments.rtol,
                          .atol = arguments.atol,
                          .ignore = arguments.ignore,
                          .rename = arguments.rename,
                          .place = arguments.place});
}

void refuse_to_overwrite_an_input(const DiffArguments& arguments) {
  for (const std::string& input : {arguments.reference, arguments.candidate}) {
    std::error_code ignored;
    if (!std::filesystem::equivalent(arguments.html, input, ignored)) continue;
    fail("--html {} would overwrite what is being compared: name a new file", printable(input));
  }
}

}  // namespace

int run_diff(const DiffArguments& arguments) {
  refuse_to_overwrite_an_input(arguments);
  const bool are_recordings =
      is_recording(arguments.reference) || is_recording(arguments.candidate);
  const Report report =
      are_recordings ? compare_recordings(arguments) : compare_checkpoints(arguments);
  fmt::print("{}",
             arguments.json ? to_json(report).dump() + "\n" : to_text(report, Palette(stdout)));
  if (!arguments.html.empty()) {
    const std::string title =
        fmt::format("{} against {}", arguments.candidate, arguments.reference);
    write_file(arguments.html, to_html({{title, report}}), Durability::Cached);
  }
  return exit_code(report.verdict);
}

}  // namespace rankwise::cli
