#pragma once

#include <functional>
#include <optional>
#include <string>

namespace rankwise {

/// This process's place in a job that torchrun, MPI or srun has started.
struct Job {
  int rank = 0;
  int size = 1;
  /// Among the ranks on this host.
  int local_rank = 0;
  int local_size = 1;
  std::string launcher;
  /// Where the ranks meet; empty if the launcher does not say.
  std::string host;
  int port = 0;
  /// Whether the launcher, and not rank 0, serves the store there.
  bool launcher_owns_store = false;
};

using Environment = std::function<const char*(const char* name)>;

/// Nothing for a process that was started alone, or as a job of one.
std::optional<Job> current_job();
std::optional<Job> job_in(const Environment& environment);

}  // namespace rankwise
