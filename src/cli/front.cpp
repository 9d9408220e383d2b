// The `rankwise` executable. Loading LibTorch takes longer than comparing a gigabyte, so this runs
// the commands that do not need it, and becomes `rankwise-engine` (main.cpp) for the others.

#include <fmt/format.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <string_view>

#include "cli/app.h"
#include "cli/commands.h"
#include "common/base/fail.h"

namespace rankwise::cli {
namespace {

CLI::App* add_diff(CLI::App& app, DiffArguments& a) {
  auto* diff = app.add_subcommand("diff", "Compare two recordings or two checkpoints");
  diff->add_option("REFERENCE", a.reference)->required();
  diff->add_option("CANDIDATE", a.candidate)->required();
  diff->add_option("--calibrate", a.calibrate, "The reference, recorded again with --float64");
  auto* rtol = diff->add_option("--rtol", a.rtol, "Allow this much, times the reference's value");
  auto* atol = diff->add_option("--atol", a.atol, "Allow this much");
  diff->add_flag("--exact", a.exact, "Allow no difference")->excludes(rtol, atol);
  diff->add_option("--ignore", a.ignore, "Leave out names that match this glob")
      ->allow_extra_args(false);
  diff->add_option("--rename", a.rename, "Rewrite names: REGEX=TEXT")->allow_extra_args(false);
  diff->add_option("--place", a.place, "Declare how a recorded tensor is split: GLOB=PLACEMENT")
      ->allow_extra_args(false);
  diff->add_flag("--json", a.json, "Print JSON");
  diff->add_option("--html", a.html, "Also write the report as one web page");
  return diff;
}

CLI::App* add_explain(CLI::App& app, ExplainArguments& a) {
  auto* explain = app.add_subcommand("explain", "Find the first fault in a trace of collectives");
  explain->add_option("TRACE_DIR", a.trace)->required();
  explain->add_flag("--json", a.json, "Print JSON");
  return explain;
}

int become_engine(char** argv) {
  std::error_code ignored;
  const auto engine =
      std::filesystem::read_symlink("/proc/self/exe", ignored).replace_filename("rankwise-engine");
  execv(engine.c_str(), argv);
  fmt::print(stderr, "rankwise: cannot run {}: {}. Install it beside rankwise\n", engine.string(),
             std::strerror(errno));
  return kBadInput;
}

int run(int argc, char** argv) {
  CLI::App app("Trains across many ranks, and checks that the result is the serial one",
               "rankwise");
  app.require_subcommand(1);
  app.set_version_flag("--version", RANKWISE_VERSION);
  for (const auto& [name, summary] : {kVerify, kTrain, kPlan}) {
    if (argc > 1 && argv[1] == std::string_view(name)) return become_engine(argv);
    app.add_subcommand(name, summary);
  }
  DiffArguments diff_arguments;
  ExplainArguments explain_arguments;
  const auto* diff = add_diff(app, diff_arguments);
  const auto* explain = add_explain(app, explain_arguments);
  return parse_and_run(app, argc, argv, [&] {
    if (diff->parsed()) return run_diff(diff_arguments);
    if (explain->parsed()) return run_explain(explain_arguments);
    fail("the command must be the first argument");
  });
}

}  // namespace
}  // namespace rankwise::cli

int main(int argc, char** argv) { return rankwise::cli::run(argc, argv); }
