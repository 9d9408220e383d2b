#include <fmt/format.h>
#include <unistd.h>

#include <atomic>
#include <charconv>
#include <future>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "checker/trace/call.h"
#include "common/base/fail.h"
#include "common/base/text.h"
#include "engine/comm/processes/process_world.h"
#include "engine/comm/processes/supervisor.h"

// Rank 0 supervises the job as a launcher would: every rank holds a control socket to it, reports
// on that how its body ended, and is told on it how the job did.

namespace rankwise {
namespace {

using Clock = std::chrono::steady_clock;

/// How long a rank gets to notice by itself that the job has failed, before its process is ended.
constexpr Seconds kPatience{2};
constexpr int kFailedRun = 2;
constexpr size_t kLongestGreeting = 16;

/// Where this process meets the others. It lasts for all the launches of the process.
struct Rendezvous {
  StorePtr store;
  /// What to listen on: loopback if the job is on one host, else every interface.
  std::string interface;
  /// This host's address, as the others reach it.
  std::string address;
};

Rendezvous open_rendezvous(const Job& job, Seconds timeout) {
  if (job.host.empty()) {
    fail("{} does not say where rank 0 is: set MASTER_ADDR to its host on every rank",
         job.launcher);
  }
  Rendezvous rendezvous;
  if (job.local_size == job.size) rendezvous.interface = rendezvous.address = "127.0.0.1";
  Socket listener;
  if (job.rank == 0 && !job.launcher_owns_store) {
    try {
      listener = Socket::listen(rendezvous.interface, job.port);
    } catch (const Error& error) {
      fail("{}. Set MASTER_PORT to a free port on every rank", error.what());
    }
  }
  const std::string host =
      job.launcher_owns_store || rendezvous.address.empty() ? job.host : rendezvous.address;
  const Socket probe = Socket::connect(host, job.port, timeout);
  if (!probe.is_open()) {
    fail(
        "timed out after {:g} s: rank 0 never joined the job, at {}:{}. Check that it was started, "
        "and MASTER_ADDR and MASTER_PORT",
        timeout.count(), printable(host), job.port);
  }
  if (rendezvous.address.empty()) rendezvous.address = probe.endpoint().first;
  rendezvous.store = open_store(host, job.port, std::move(listener), timeout);
  return rendezvous;
}

/// The address at which other hosts reached rank 0's, if any did. That host may not know it: its
/// own name often resolves to loopback there.
std::string outside_address(const std::vector<Socket>& control_sockets) {
  for (const Socket& control_socket : control_sockets) {
    if (auto address = control_socket.endpoint().first; !is_loopback(address)) return address;
  }
  return "";
}

/// On rank 0: takes a control socket from every rank, or says who did not come.
Outcome gather_lifelines(const Socket& listener, std::vector<Socket>& control_sockets,
                         Seconds timeout) {
  const auto deadline = Clock::now() + timeout;
  for (size_t count = 0; count < control_sockets.size() && Clock::now() < deadline;) {
    if (!listener.is_readable(deadline - Clock::now())) continue;
    Socket socket = listener.accept();
    const std::string greeting = socket.receive(kLongestGreeting).value_or("");
    size_t rank = control_sockets.size();
    std::from_chars(greeting.data(), greeting.data() + greeting.size(), rank);
    if (rank >= control_sockets.size()) continue;
    if (control_sockets[rank].is_open()) {
      Outcome refusal{.failure = Failure{fmt::format("two processes claim to be rank {}", rank)}};
      send_outcome(socket, refusal);
      return refusal;
    }
    control_sockets[rank] = std::move(socket);
    ++count;
  }
  std::vector<int> missing;
  for (int rank = 0; rank < std::ssize(control_sockets); ++rank) {
    if (!control_sockets[rank].is_open()) missing.push_back(rank);
  }
  if (missing.empty()) return {.result = outside_address(control_sockets)};
  return {.failure =
              Failure{fmt::format("timed out after {:g} s: {} never joined the job",
                                  timeout.count(), collective_log::describe_ranks(missing))}};
}

std::string exit_reason(int rank) {
  return fmt::format("rank {} was killed, crashed or lost its connection", rank);
}

/// Tells all ranks when to start, and then how the job ended.
void supervise_job(const Socket& listener, int size, Seconds timeout) {
  std::vector<Socket> control_sockets(size);
  const auto tell_all = [&](const Outcome& outcome) {
    // Rank 0 last, for its process may end as soon as it knows.
    for (int rank = size - 1; rank >= 0; --rank) send_outcome(control_sockets[rank], outcome);
  };
  const Outcome start = gather_lifelines(listener, control_sockets, timeout);
  tell_all(start);
  if (!start.failure) tell_all({.failure = supervise(control_sockets, exit_reason).failure});
}

Outcome hear_from_supervisor(const Socket& control_socket) {
  while (!control_socket.is_readable(Seconds(3600))) {
  }
  return receive_outcome(control_socket)
      .value_or(Outcome{.failure = Failure{exit_reason(0), true}});
}

int supervisor_port(c10d::Store& store, Seconds timeout) {
  const auto deadline = Clock::now() + timeout;
  while (!store.check({"supervisor"})) {
    if (Clock::now() > deadline) {
      fail("timed out after {:g} s: rank 0 never joined the job", timeout.count());
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return std::stoi(store.get_to_str("supervisor"));
}

}  // namespace

Outcome join_job(const Job& job, const LaunchOptions& options, const Body& body) {
  // Never destroyed: at exit, peers may still be talking to its store.
  static const Rendezvous& rendezvous = *new Rendezvous(open_rendezvous(job, options.timeout));
  static std::atomic<int> launches = 0;
  const auto store = c10::make_intrusive<c10d::PrefixStore>(
      fmt::format("rankwise/{}/{}", job.attempt, launches++), rendezvous.store);

  std::jthread supervisor;
  Socket control_socket;
  try {
    if (job.rank == 0) {
      Socket listener = Socket::listen(rendezvous.interface, 0);
      store->set("supervisor", std::to_string(listener.endpoint().second));
      supervisor = std::jthread(supervise_job, std::move(listener), job.size, options.timeout);
    }
    const std::string& host = rendezvous.interface.empty() ? job.host : rendezvous.interface;
    control_socket = Socket::connect(host, supervisor_port(*store, options.timeout), kPatience);
  } catch (const c10::DistError&) {
    return {.failure = Failure{exit_reason(0)}};
  }
  control_socket.send(std::to_string(job.rank));
  Outcome start = hear_from_supervisor(control_socket);
  if (start.failure) return start;
  const std::string& address =
      is_loopback(rendezvous.address) && !start.result.empty() ? start.result : rendezvous.address;

  const bool interface_is_named = std::getenv("GLOO_SOCKET_IFNAME") != nullptr;
  auto world =
      std::make_unique<ProcessWorld>(RankInfo{job.rank, job.size, job.local_rank, job.local_size},
                                     options, store, interface_is_named ? "" : address);
  auto running = std::async(std::launch::async, [&] {
    Outcome outcome = world->run(body);
    send_outcome(control_socket, {.failure = outcome.failure});
    return std::move(outcome.result);
  });
  const auto failure = hear_from_supervisor(control_socket).failure;
  if (!failure) return {.result = running.get()};
  if (running.wait_for(kPatience) != std::future_status::ready) {
    // Nothing can interrupt it, and it uses our caller's variables.
    fmt::print(stderr, "rankwise: {}\n", failure->message);
    std::fflush(nullptr);
    _exit(kFailedRun);
  }
  // Left open: a backend's destructor would wait for calls that can no longer finish.
  std::ignore = world.release();
  return {.failure = failure};
}

}  // namespace rankwise
