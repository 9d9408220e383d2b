#include <CLI/CLI.hpp>
#include <exception>

#include "cli/commands.h"

// Until each command has its file, calling it is an error.
namespace rankwise::cli {
[[gnu::weak]] int run_diff(const DiffArguments& /*arguments*/) {
  throw std::logic_error("diff is not built");
}
[[gnu::weak]] int run_explain(const ExplainArguments& /*arguments*/) {
  throw std::logic_error("explain is not built");
}
}  // namespace rankwise::cli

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

int run(int argc, char** argv) {
  CLI::App app("Trains across many ranks, and checks that the result is the serial one",
               "rankwise");
  app.require_subcommand(1);
  DiffArguments diff_arguments;
  ExplainArguments explain_arguments;
  const auto* diff = add_diff(app, diff_arguments);
  add_explain(app, explain_arguments);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kDone : kBadInput;
  }
  return diff->parsed() ? run_diff(diff_arguments) : run_explain(explain_arguments);
}

}  // namespace
}  // namespace rankwise::cli

int main(int argc, char** argv) {
  try {
    return rankwise::cli::run(argc, argv);
  } catch (const std::exception& error) {
    fmt::print(stderr, "rankwise: {}\n", error.what());
    return rankwise::cli::kBadInput;
  }
}
