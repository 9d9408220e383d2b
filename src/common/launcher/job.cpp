#include "common/launcher/job.h"

#include <fcntl.h>
#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <string_view>

#include "common/base/fail.h"
#include "common/base/text.h"

namespace rankwise {
namespace {

constexpr int kMostRanks = 1 << 20;
constexpr int kTorchPort = 29500;

class Variables {
 public:
  explicit Variables(const Environment& environment) : environment_(environment) {}

  std::string text(const char* name) const {
    const char* value = environment_(name);
    return value == nullptr ? "" : value;
  }

  bool has(const char* name) const { return !text(name).empty(); }

  int number(const char* name, int least, int most, std::optional<int> fallback = {}) const {
    const std::string value = text(name);
    if (value.empty() && fallback) return *fallback;
    int number = 0;
    const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), number);
    if (error != std::errc() || end != value.data() + value.size() || number < least ||
        number > most) {
      fail("the environment has {}='{}': set it to a whole number from {} to {}", name,
           printable(value), least, most);
    }
    return number;
  }

  Job place(std::string launcher, const char* rank, const char* size,
            const char* local_rank) const {
    Job job{.size = number(size, 1, kMostRanks), .launcher = std::move(launcher)};
    job.rank = number(rank, 0, job.size - 1);
    job.local_rank = number(local_rank, 0, job.size - 1, 0);
    return job;
  }

 private:
  const Environment& environment_;
};

/// A port that all ranks derive alike from their job's name, below those that Linux hands out.
int port_for(std::string_view job_name) {
  uint32_t hash = 0;
  for (const char letter : job_name) hash = hash * 31 + static_cast<unsigned char>(letter);
  return 20000 + static_cast<int>(hash % 12000);
}

/// The first name in a Slurm host list: "gpu007" of "gpu[007-009,012],login1".
std::string first_host(std::string_view hosts) {
  std::string host;
  for (size_t at = 0; at < hosts.size() && hosts[at] != ','; ++at) {
    if (hosts[at] != '[') {
      host += hosts[at];
      continue;
    }
    host += hosts.substr(at + 1, hosts.find_first_of("-,]", at) - at - 1);
    at = std::min(hosts.find(']', at), hosts.size());
  }
  return host;
}

/// One node's entry in a Slurm count list, where "2(x3),1" stands for 2, 2, 2, 1.
int tasks_on_node(const std::string& counts, long node) {
  for (const char* at = counts.c_str(); *at != '\0';) {
    char* end = nullptr;
    const long tasks = std::strtol(at, &end, 10);
    if (tasks < 1 || tasks > kMostRanks) break;
    node -= std::string_view(end).starts_with("(x") ? std::strtol(end + 2, &end, 10) : 1;
    if (node < 0) return static_cast<int>(tasks);
    at = end + std::string_view(end).starts_with(')');
    if (*at++ != ',') break;
  }
  return 1;
}

Job torchrun_job(const Variables& variables) {
  Job job = variables.place("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK");
  const std::string master = variables.text("MASTER_ADDR");
  const bool on_one_host = master == "localhost" || master == "127.0.0.1";
  job.local_size = variables.number("LOCAL_WORLD_SIZE", 1, job.size, on_one_host ? job.size : 1);
  job.port = kTorchPort;
  job.launcher_owns_store = variables.text("TORCHELASTIC_USE_AGENT_STORE") == "True";
  return job;
}

Job mpirun_job(const Variables& variables) {
  Job job = variables.place("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                            "OMPI_COMM_WORLD_LOCAL_RANK");
  job.local_size = variables.number("OMPI_COMM_WORLD_LOCAL_SIZE", 1, job.size, 1);
  job.port = port_for(variables.text("PMIX_NAMESPACE"));
  return job;
}

/// MPICH's and Intel MPI's mpiexec.
Job hydra_job(const Variables& variables) {
  Job job = variables.place("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID");
  job.local_size = variables.number("MPI_LOCALNRANKS", 1, job.size, 1);
  // It does not name its jobs, but the ranks of one host are children of one process.
  job.port = job.local_size == job.size ? port_for(std::to_string(getppid())) : kTorchPort;
  return job;
}

Job srun_job(const Variables& variables) {
  Job job = variables.place("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID");
  job.local_size = tasks_on_node(variables.text("SLURM_STEP_TASKS_PER_NODE"),
                                 variables.number("SLURM_NODEID", 0, kMostRanks, 0));
  job.host = first_host(variables.text("SLURM_STEP_NODELIST"));
  job.port = port_for(variables.text("SLURM_JOB_ID") + "." + variables.text("SLURM_STEP_ID"));
  return job;
}

bool has_terminal() {
  const int terminal = open("/dev/tty", O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (terminal >= 0) close(terminal);
  return terminal >= 0;
}

}  // namespace

std::optional<Job> current_job() {
  return job_in([](const char* name) -> const char* {
    // The tasks that an `srun --pty` shell starts with srun inherit its port, but not its terminal.
    if (std::string_view(name) == "SLURM_PTY_PORT" && !has_terminal()) return nullptr;
    return std::getenv(name);
  });
}

std::optional<Job> job_in(const Environment& environment) {
  const Variables variables(environment);
  // srun may start the others, so it comes last. A batch script has a rank, but no step, and
  // the shell of `srun --pty` has a step whose other tasks do not run its commands.
  Job job;
  if (variables.has("RANK") && variables.has("WORLD_SIZE")) {
    job = torchrun_job(variables);
  } else if (variables.has("OMPI_COMM_WORLD_SIZE")) {
    job = mpirun_job(variables);
  } else if (variables.has("PMI_SIZE") && variables.has("MPI_LOCALNRANKS")) {
    job = hydra_job(variables);
  } else if (variables.has("SLURM_STEP_NUM_TASKS") && !variables.has("SLURM_PTY_PORT")) {
    job = srun_job(variables);
  }
  if (job.size == 1) return std::nullopt;
  if (job.local_size == job.size) job.host = "127.0.0.1";
  if (variables.has("MASTER_ADDR")) job.host = variables.text("MASTER_ADDR");
  job.port = variables.number("MASTER_PORT", 1, 65535, job.port);
  return job;
}

}  // namespace rankwise
