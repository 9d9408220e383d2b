#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <iostream>
#include <mutex>
#include <thread>

#include "common/base/fail.h"
#include "engine/comm/processes/process_world.h"
#include "engine/comm/processes/supervisor.h"
#include "engine/comm/tracing/memory_logs.h"

namespace rankwise {
namespace {

constexpr const char* kLoopback = "127.0.0.1";

void flush_output() {
  std::cout.flush();
  std::fflush(nullptr);
}

/// The forked ranks, none of which outlives this object.
class Children {
 public:
  Children() = default;
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;

  ~Children() {
    for (const pid_t pid : pids_) {
      if (pid > 0) kill(pid, SIGKILL);
    }
    for (size_t rank = 0; rank < pids_.size(); ++rank) reap(rank);
  }

  /// Runs `child`, which must not return, in a new process that holds one end of a control socket.
  void fork(const std::function<void(const Socket&)>& child) {
    // A process forked by another launch just now would hold the socket open after a death.
    static std::mutex forking;
    std::unique_lock lock(forking);
    auto [ours, theirs] = Socket::pair();
    const pid_t parent = getpid();
    const pid_t pid = ::fork();
    if (pid < 0) fail("cannot start rank {}: {}", pids_.size(), std::strerror(errno));
    if (pid == 0) {
      lock.unlock();
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() != parent) _exit(1);
      control_sockets_.clear();
      child(theirs);
    }
    pids_.push_back(pid);
    control_sockets_.push_back(std::move(ours));
  }

  const std::vector<Socket>& control_sockets() const { return control_sockets_; }

  std::string exit_reason(int rank) {
    const int status = reap(rank);
    if (!WIFSIGNALED(status)) {
      return fmt::format("rank {} exited early, with status {}", rank, WEXITSTATUS(status));
    }
    return fmt::format("rank {} was killed by signal {} ({}){}", rank, WTERMSIG(status),
                       strsignal(WTERMSIG(status)),
                       WTERMSIG(status) == SIGKILL ? ", perhaps for lack of memory" : "");
  }

 private:
  int reap(size_t rank) {
    int status = 0;
    const pid_t pid = std::exchange(pids_[rank], 0);
    while (pid > 0 && waitpid(pid, &status, 0) < 0 && errno == EINTR) {
    }
    return status;
  }

  std::vector<pid_t> pids_;
  std::vector<Socket> control_sockets_;
};

/// Reports, and then keeps its connections open for its peers until the launcher ends it.
[[noreturn]] void report(const Socket& control_socket, const Outcome& outcome) {
  flush_output();
  send_outcome(control_socket, outcome);
  while (true) pause();
}

}  // namespace

Outcome launch_processes(int ranks, const LaunchOptions& options, const Body& body) {
  // The port is ours from before any rank starts, so nobody else can take it.
  Socket listener = Socket::listen(kLoopback, 0);
  const int port = listener.endpoint().second;
  const MemoryLogs logs(ranks);
  const auto run_rank = [&](int rank, const Socket& control_socket) {
    try {
      if (rank != 0) listener = {};
      ProcessWorld world({rank, ranks, rank, ranks}, options,
                         open_store(kLoopback, port, std::move(listener), options.timeout),
                         kLoopback);
      report(control_socket, logs.run(world, body));
    } catch (const std::exception& error) {
      const auto message = fmt::format("rank {} could not start: {}", rank, error.what());
      report(control_socket, {.failure = Failure{message}});
    }
  };

  flush_output();
  Children children;
  for (int rank = 0; rank < ranks; ++rank) {
    // The forking thread's OpenMP team was not copied with it; a new thread starts its own.
    children.fork([&](const Socket& control_socket) noexcept {
      std::thread(run_rank, rank, std::cref(control_socket)).join();
    });
  }
  listener = {};
  Outcome outcome =
      supervise(children.control_sockets(), [&](int rank) { return children.exit_reason(rank); });
  logs.explain(outcome.failure);
  return outcome;
}

}  // namespace rankwise
