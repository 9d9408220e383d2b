#include <CLI/CLI.hpp>

#include "cli/app.h"
#include "cli/commands.h"
#include "cli/run_arguments.h"
#include "engine/train/tensor_memory.h"

namespace rankwise::cli {
namespace {

CLI::App* add_run(CLI::App& app, Command command, RunArguments& a) {
  const auto [name, summary] = command == Command::Verify ? kVerify : kTrain;
  auto* run = app.add_subcommand(name, summary);
  run->add_option("CONFIG", a.config, "A TOML file whose keys are these flags; flags win");
  Settings defaults;
  const nlohmann::json shown = saved_settings(defaults);
  for (const Setting& setting : table_of(defaults)) {
    if (setting.only.value_or(command) != command) continue;
    const auto keep = [&a, name = setting.name](const std::string& word) {
      a.flags[name].push_back(word);
    };
    if (std::holds_alternative<bool*>(setting.value)) {
      // CLI11 counts --flag=false as -1.
      const auto keep_truth = [keep](int64_t count) { keep(count > 0 ? "true" : "false"); };
      run->add_flag_function("--" + setting.name, keep_truth, setting.help);
      continue;
    }
    auto* option = run->add_option_function<std::string>("--" + setting.name, keep, setting.help);
    option->trigger_on_parse()->type_name("");
    if (const auto value = shown.value(setting.name, nlohmann::json()); value.is_number()) {
      option->default_str(value.dump());
    }
  }
  run->add_flag("--json", a.json, "Print JSON");
  if (command == Command::Verify) {
    run->add_option("--html", a.html, "Also write the report as one web page");
  }
  return run;
}

CLI::App* add_plan(CLI::App& app, PlanArguments& a) {
  auto* plan = app.add_subcommand(kPlan.name, kPlan.summary);
  plan->add_option("--layout", a.layout, "Such as dp=2,pp=2,tp=2")->required();
  auto* layers = plan->add_option("--layers", a.layers, "Deal this many layers to the stages");
  plan->add_option("--model", a.model, "A Hugging Face folder or hub name")->excludes(layers);
  plan->add_option("--seq-len", a.seq_len, "Tokens in a sequence; default: 64")->excludes(layers);
  plan->add_option("--batch", a.batch, "Sequences in a step; default: 8")->excludes(layers);
  plan->add_option("--dtype", a.dtype, "fp32, fp64, bf16 or fp16");
  plan->add_flag("--json", a.json, "Print JSON");
  return plan;
}

int run(int argc, char** argv) {
  CLI::App app("", "rankwise");
  app.require_subcommand(1);
  RunArguments run_arguments;
  PlanArguments plan_arguments;
  const auto* verify = add_run(app, Command::Verify, run_arguments);
  const auto* train = add_run(app, Command::Train, run_arguments);
  add_plan(app, plan_arguments);
  return parse_and_run(app, argc, argv, [&] {
    if (verify->parsed() || train->parsed()) keep_tensor_memory();
    if (verify->parsed()) return run_verify(run_arguments);
    if (train->parsed()) return run_train(run_arguments);
    return run_plan(plan_arguments);
  });
}

}  // namespace
}  // namespace rankwise::cli

int main(int argc, char** argv) { return rankwise::cli::run(argc, argv); }
