#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "rankwise/group.h"

namespace rankwise {

using Seconds = std::chrono::duration<double>;

/// One rank's connection to its job. Nothing that uses it can tell threads from processes.
class World {
 public:
  virtual ~World() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// Where this rank computes.
  virtual c10::Device device() const = 0;
  /// The longest wait for a peer, as given at launch.
  virtual Seconds timeout() const = 0;

  /// The transport of a new group of two or more. Each of `members`, and nobody else, calls this
  /// with the same arguments; it may block until all have. A name may be used again.
  virtual c10::intrusive_ptr<c10d::Backend> connect(const std::string& name,
                                                    const std::vector<int>& members,
                                                    Seconds timeout) = 0;

  /// A new group on `connect`, or the group of one.
  Group group(const std::string& name, const std::vector<int>& members);
  /// A new group of all ranks.
  Group everyone(const std::string& name = "world");
};

enum class Transport { Threads, Gloo, Nccl };

struct LaunchOptions {
  Transport transport = Transport::Threads;
  c10::DeviceType device = c10::kCPU;
  Seconds timeout{300};
  /// If set, every rank logs its collectives there, for `rankwise explain`.
  std::filesystem::path trace;
  /// Turns SIGTERM, to the launcher or to a rank, into `stop_requested`.
  bool catch_sigterm = false;
};

/// Runs `body` on `ranks` ranks, as threads or as local processes, and returns what rank 0
/// returned. Under torchrun, mpirun or srun this process joins that job as one of its ranks
/// instead, and gets its own result; but a single rank, or a launch inside a rank, stays local.
/// When a rank throws, all stop and its error is thrown here.
std::string launch(int ranks, const LaunchOptions& options,
                   const std::function<std::string(World&)>& body);

/// Whether a launch with `catch_sigterm` was sent that signal. Ranks learn of it at different
/// moments, and on another host not at all: reduce the answer before acting on it.
bool stop_requested();

}  // namespace rankwise
