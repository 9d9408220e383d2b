#include <malloc.h>

#include <CLI/CLI.hpp>
#include <exception>

#include "cli/commands.h"
#include "cli/run_arguments.h"

namespace rankwise::cli {
namespace {

CLI::App* add_run(CLI::App& app, Command command, RunArguments& a) {
  auto* run =
      command == Command::Verify
          ? app.add_subcommand("verify", "Train under a layout beside a serial run, and compare")
          : app.add_subcommand("train", "Train a language model under a layout");
  run->add_option("CONFIG", a.config, "A TOML file whose keys are these flags; flags win");
  Settings defaults;
  const nlohmann::json shown = saved_settings(defaults);
  for (const Setting& setting : table_of(defaults)) {
    if (setting.only.value_or(command) != command) continue;
    const auto keep = [&a, name = setting.name](const std::string& word) {
      a.flags[name].push_back(word);
    };
    if (std::holds_alternative<bool*>(setting.value)) {
      run->add_flag_callback("--" + setting.name, [keep] { keep(""); }, setting.help);
      continue;
    }
    auto* option = run->add_option_function<std::string>("--" + setting.name, keep, setting.help);
    option->trigger_on_parse()->type_name("");
    if (const auto value = shown.value(setting.name, nlohmann::json()); value.is_number()) {
      option->default_str(value.dump());
    }
  }
  run->add_flag("--json", a.json, "Print JSON");
  if (command == Command::Verify)
    run->add_option("--html", a.html, "Also write the report as one web page");
  return run;
}

CLI::App* add_plan(CLI::App& app, PlanArguments& a) {
  auto* plan = app.add_subcommand("plan", "Show a layout's groups, stages, schedule and memory");
  plan->add_option("--layout", a.layout, "Such as dp=2,pp=2,tp=2")->required();
  auto* layers = plan->add_option("--layers", a.layers, "Deal this many layers to the stages");
  plan->add_option("--model", a.model, "A Hugging Face folder or hub name")->excludes(layers);
  plan->add_option("--dtype", a.dtype, "fp32, fp64, bf16 or fp16");
  plan->add_flag("--json", a.json, "Print JSON");
  return plan;
}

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

/// By default glibc returns each step's tensors to the system, and faults them in again in the
/// next.
void keep_freed_memory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
  mallopt(M_TOP_PAD, 64 << 20);
#endif
}

int run(int argc, char** argv) {
  CLI::App app("Trains across many ranks, and checks that the result is the serial one",
               "rankwise");
  app.require_subcommand(1);
  app.set_version_flag("--version", RANKWISE_VERSION);
  RunArguments run_arguments;
  PlanArguments plan_arguments;
  const auto* verify = add_run(app, Command::Verify, run_arguments);
  const auto* train = add_run(app, Command::Train, run_arguments);
  const auto* plan = add_plan(app, plan_arguments);
  DiffArguments diff_arguments;
  ExplainArguments explain_arguments;
  const auto* diff = add_diff(app, diff_arguments);
  add_explain(app, explain_arguments);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kDone : kBadInput;
  }
  if (verify->parsed() || train->parsed()) keep_freed_memory();
  if (verify->parsed()) return run_verify(run_arguments);
  if (train->parsed()) return run_train(run_arguments);
  if (plan->parsed()) return run_plan(plan_arguments);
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
