// The `rankwise` executable. Loading LibTorch takes longer than comparing a gigabyte, so this runs
// the commands that do not need it, and becomes `rankwise-engine` (main.cpp) for the others.

#include <fmt/format.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <string_view>

#include "cli/app.h"
#include "cli/commands.h"
#include "common/base/fail.h"

namespace rankwise::cli {
namespace {

void add_alignment_and_output(CLI::App& command, auto& a) {
  command.add_option("--ignore", a.ignore, "Leave out names that match this glob")
      ->allow_extra_args(false);
  command.add_option("--rename", a.rename, "Rewrite names: REGEX=TEXT")->allow_extra_args(false);
  command.add_option("--place", a.place, "Declare how a recorded tensor is split: GLOB=PLACEMENT")
      ->allow_extra_args(false);
  command.add_flag("--json", a.json, "Print JSON");
  command.add_option("--html", a.html, "Also write the report as one web page");
}

CLI::App* add_check(CLI::App& app, CheckArguments& a) {
  auto* check = app.add_subcommand(
      "check", "Check a training program as it is: rankwise check -- torchrun ... train.py");
  check->add_option("--reference", a.reference,
                    "The serial command; by default rank 0's own, as a world of one");
  check->add_option("--steps", a.steps, "A count, or a window such as 50:52")
      ->capture_default_str();
  check
      ->add_option("--precision", a.precision,
                   "Check a 16-bit program widened to fp32, in its own dtype, or both")
      ->check(CLI::IsMember({"both", "wide", "own"}))
      ->capture_default_str();
  check
      ->add_option("--timeout", a.timeout,
                   "Seconds that ranks may wait for a peer, before the run is ended and explained")
      ->check(CLI::Range(1.0, 1e6))
      ->capture_default_str();
  check->add_option("--accept", a.accept, "Check the rest of a run that means this mistake")
      ->allow_extra_args(false);
  check->add_option("--keep", a.keep,
                    "Leave the runs' logs, tensors and output in this new folder");
  check
      ->add_option("--adaptor", a.adaptors, "A Python file that says where a framework keeps state")
      ->check(CLI::ExistingFile)
      ->allow_extra_args(false);
  check->add_flag("--map", a.map, "Also print where each weight lies on the ranks");
  add_alignment_and_output(*check, a);
  check->footer("After the options: -- COMMAND..., any command that starts the ranks");
  return check;
}

CLI::App* add_diff(CLI::App& app, DiffArguments& a) {
  auto* diff = app.add_subcommand("diff", "Compare two recordings or two checkpoints");
  diff->add_option("REFERENCE", a.reference)->required();
  diff->add_option("CANDIDATE", a.candidate)->required();
  diff->add_option("--calibrate", a.calibrate, "The reference, recorded again with --float64");
  auto* rtol = diff->add_option("--rtol", a.rtol, "Allow this much, times the reference's value");
  auto* atol = diff->add_option("--atol", a.atol, "Allow this much");
  diff->add_flag("--exact", a.exact, "Allow no difference")->excludes(rtol, atol);
  add_alignment_and_output(*diff, a);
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
  CLI::App app("Checks that a parallel training run computes what one process would", "rankwise");
  app.require_subcommand(1);
  app.set_version_flag("--version", RANKWISE_VERSION);
  CheckArguments check_arguments;
  const auto* check = add_check(app, check_arguments);
  if (argc > 1 && argv[1] == std::string_view("check")) {
    // The command's words are its own, whatever they look like.
    char** dashes = std::find(argv, argv + argc, std::string_view("--"));
    check_arguments.command.assign(std::min(dashes + 1, argv + argc), argv + argc);
    argc = static_cast<int>(dashes - argv);
  }
  for (const auto& [name, summary] : {kVerify, kTrain, kPlan}) {
    if (argc > 1 && argv[1] == std::string_view(name)) return become_engine(argv);
    app.add_subcommand(name, summary);
  }
  DiffArguments diff_arguments;
  ExplainArguments explain_arguments;
  const auto* diff = add_diff(app, diff_arguments);
  const auto* explain = add_explain(app, explain_arguments);
  return parse_and_run(app, argc, argv, [&] {
    if (check->parsed() && check_arguments.command.empty()) {
      fail(
          "give the command after two dashes, as in: rankwise check -- torchrun --nproc-per-node 2 "
          "train.py");
    }
    if (check->parsed()) return run_check(check_arguments);
    if (diff->parsed()) return run_diff(diff_arguments);
    if (explain->parsed()) return run_explain(explain_arguments);
    fail("the command must be the first argument");
  });
}

}  // namespace
}  // namespace rankwise::cli

int main(int argc, char** argv) { return rankwise::cli::run(argc, argv); }
