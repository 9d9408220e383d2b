#include "checker/check/command_runner.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <array>

#include "checker/check/run_log.h"
#include "common/base/environment.h"
#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/json_file.h"
#include "common/files/output_file.h"
#include "common/files/text_file.h"
#include "generated/startup_script.h"

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;

/// Each rank writes the world size to its file "done" after its last step.
bool all_ranks_are_done(const fs::path& run) {
  if (!fs::exists(rank_file(run, 0, "done"))) return false;
  const int world = std::stoi(read_text(rank_file(run, 0, "done")));
  for (int rank = 1; rank < world; ++rank) {
    if (!fs::exists(rank_file(run, rank, "done"))) return false;
  }
  return true;
}

/// Rank 0's variables, for a job that has no other rank and no launcher to talk to.
void shrink_to_one(std::map<std::string, std::string>& environment) {
  constexpr std::array kSizes = {"LOCAL_SIZE",
                                 "CROSS_SIZE",
                                 "GROUP_WORLD_SIZE",
                                 "ROLE_WORLD_SIZE",
                                 "OMPI_COMM_WORLD_SIZE",
                                 "OMPI_COMM_WORLD_LOCAL_SIZE",
                                 "PMI_SIZE",
                                 "MPI_LOCALNRANKS",
                                 "SLURM_NTASKS",
                                 "SLURM_STEP_NUM_TASKS",
                                 "SLURM_NPROCS",
                                 "SLURM_NTASKS_PER_NODE"};
  constexpr std::array kConnections = {"TORCHELASTIC_USE_AGENT_STORE", "OMPI_MCA_", "PMIX_",
                                       "PMI_FD", "PMI_PORT"};
  std::erase_if(environment, [&](const auto& variable) {
    return std::ranges::any_of(kConnections,
                               [&](const char* name) { return variable.first.starts_with(name); });
  });
  for (const char* name : kSizes) {
    if (environment.contains(name)) environment[name] = "1";
  }
  // On port 0 the store takes any that is free.
  for (const char* name : {"RANK", "LOCAL_RANK", "MASTER_PORT"}) environment[name] = "0";
  for (const char* name : {"WORLD_SIZE", "LOCAL_WORLD_SIZE"}) environment[name] = "1";
  environment["MASTER_ADDR"] = "127.0.0.1";
}

}  // namespace

CommandRunner::CommandRunner(const Workspace& workspace, std::vector<std::string> command,
                             std::vector<std::string> reference, Seconds timeout)
    : temporary_(workspace.temporary()),
      command_(std::move(command)),
      reference_(std::move(reference)),
      timeout_(timeout) {
  fs::create_directories(temporary_ / "site");
  write_file(temporary_ / "site/sitecustomize.py", kStartupScript, Durability::Cached);
}

std::string CommandRunner::run(const nlohmann::json& settings) {
  const bool is_candidate = settings.at("role") == "candidate";
  const bool is_alone = !is_candidate && reference_.empty();
  Program program = is_alone ? rank_zero_alone()
                             : Program{is_candidate ? command_ : reference_, current_environment()};
  const fs::path run = settings.at("folder");
  nlohmann::json all = settings;
  all["trace"] = run / "trace";
  all["is_alone"] = is_alone;
  if (is_candidate) all["launch_file"] = temporary_ / "launch";
  auto& environment = program.environment;
  environment["RANKWISE_HOOKS"] = nlohmann::json::array({"rankwise._check", all}).dump();
  const std::string site = temporary_ / "site";
  if (std::string& path = environment["PYTHONPATH"]; !path.starts_with(site))
    path = path.empty() ? site : site + ":" + path;
  // Ended early, a program cannot remove its temporary files. The compiler's cache must stay.
  const std::string user = environment_variable("LOGNAME", environment_variable("USER", "root"));
  environment.try_emplace("TORCHINDUCTOR_CACHE_DIR",
                          fs::temp_directory_path() / ("torchinductor_" + user));
  environment["TMPDIR"] = temporary_;
  // Or the order of a set would differ between the reference's runs, and pass for rounding.
  if (!is_candidate) environment.try_emplace("PYTHONHASHSEED", "0");

  const fs::path output = run / "output";
  HangWatch watch(run / "trace", timeout_);
  try {
    const int status = run_program(program, output, [&] {
      watch.look();
      return fs::exists(run / "refusal") || all_ranks_are_done(run);
    });
    if (status == 0) return "";
    watch.look_back();
    return fmt::format("failed with exit status {}:{}", status, error_in(output));
  } catch (const Hang& hang) {
    if (is_candidate && settings.at("widen") == false) throw;
    return fmt::format("failed in its collectives:\n    {}", hang.what());
  }
}

Program CommandRunner::rank_zero_alone() const {
  const auto launch = read_json(temporary_ / "launch");
  if (!launch.at("is_launched").get<bool>()) {
    const bool is_parallel = launch.at("world") > 1;
    fail(
        "{}, so say which command is the reference, as in:\n"
        "    rankwise check --reference \"{}\" -- {}",
        is_parallel ? "the program starts its own ranks" : "the command is one process",
        is_parallel ? "python train.py --devices 1" : "python before.py",
        printable(fmt::format("{}", fmt::join(command_, " "))));
  }
  Program program{launch.at("command"), launch.at("environment"),
                  launch.at("directory").get<std::string>()};
  shrink_to_one(program.environment);
  return program;
}

}  // namespace rankwise::check
