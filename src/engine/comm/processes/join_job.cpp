#include <fmt/format.h>
#include <unistd.h>

#include <atomic>
#include <charconv>
#include <future>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "engine/comm/processes/process_world.h"
#include "engine/comm/processes/rendezvous.h"
#include "engine/comm/processes/supervisor.h"

// Ranks meet in the store. Rank 0 then supervises the job as a launcher would: every rank reports
// on a control socket how its body ended, and is told on it how the job did.

namespace rankwise {
namespace {

/// How long a rank gets to notice by itself that the job has failed, before its process is ended.
constexpr Seconds kPatience{2};
/// How long the ranks, which have all joined, may take to open their control sockets.
constexpr Seconds kLongestConnect{60};
constexpr int kFailedRun = 2;
constexpr size_t kLongestGreeting = 16;
constexpr const char* kSupervisorPort = "supervisor_port";

std::string exit_reason(int rank) {
  return fmt::format("rank {} was killed, crashed or lost its connection", rank);
}

Outcome connect_and_supervise(const Socket& listener, std::vector<Socket>& control_sockets,
                              Seconds timeout) {
  for (size_t count = 0; count < control_sockets.size() && listener.is_readable(timeout);) {
    Socket socket = listener.accept();
    const std::string greeting = socket.receive(kLongestGreeting).value_or("");
    size_t rank = control_sockets.size();
    std::from_chars(greeting.data(), greeting.data() + greeting.size(), rank);
    if (rank >= control_sockets.size() || control_sockets[rank].is_open()) continue;
    control_sockets[rank] = std::move(socket);
    ++count;
  }
  for (int rank = 0; rank < std::ssize(control_sockets); ++rank) {
    if (!control_sockets[rank].is_open()) return {.failure = Failure{exit_reason(rank)}};
  }
  return {.failure = supervise(control_sockets, exit_reason).failure};
}

void supervise_job(const Socket& listener, int size, Seconds timeout) {
  std::vector<Socket> control_sockets(size);
  const Outcome outcome =
      connect_and_supervise(listener, control_sockets, std::min(timeout, kLongestConnect));
  // Rank 0 last, for its process may end as soon as it knows.
  for (int rank = size - 1; rank >= 0; --rank) send_outcome(control_sockets[rank], outcome);
}

Outcome outcome_of_job(const Socket& control_socket) {
  while (control_socket.is_open() && !control_socket.is_readable(Seconds(3600))) {
  }
  return receive_outcome(control_socket)
      .value_or(Outcome{.failure = Failure{exit_reason(0), true}});
}

}  // namespace

Outcome join_job(const Job& job, const LaunchOptions& options, const Body& body) {
  // Never destroyed: at exit, peers may still be talking to its store.
  static const Rendezvous& rendezvous = *new Rendezvous(job, options.timeout);
  static std::atomic<int> launches = 0;
  const auto store = c10::make_intrusive<c10d::PrefixStore>(
      fmt::format("rankwise/{}/{}", rendezvous.attempt, launches++), rendezvous.store);

  std::jthread supervisor;
  Socket control_socket;
  std::string address;
  try {
    Socket listener;
    if (job.rank == 0) {
      listener = Socket::listen(rendezvous.interface, 0);
      store->set(kSupervisorPort, std::to_string(listener.endpoint().second));
    }
    address = rendezvous.join(*store, job, options.timeout);
    if (job.rank == 0)
      supervisor = std::jthread(supervise_job, std::move(listener), job.size, options.timeout);
    const std::string& host = rendezvous.interface.empty() ? job.host : rendezvous.interface;
    control_socket =
        Socket::connect(host, std::stoi(store->get_to_str(kSupervisorPort)), kPatience);
  } catch (const c10::DistError&) {
    return {.failure = Failure{exit_reason(0)}};
  }
  control_socket.send(std::to_string(job.rank));

  const bool interface_is_named = std::getenv("GLOO_SOCKET_IFNAME") != nullptr;
  auto world =
      std::make_unique<ProcessWorld>(RankInfo{job.rank, job.size, job.local_rank, job.local_size},
                                     options, store, interface_is_named ? "" : address);
  auto running = std::async(std::launch::async, [&] {
    Outcome outcome = world->run(body);
    send_outcome(control_socket, {.failure = outcome.failure});
    return std::move(outcome.result);
  });
  auto failure = outcome_of_job(control_socket).failure;
  if (!failure) return {.result = running.get()};
  if (failure->in_transport && options.transport == Transport::Nccl && options.trace.empty()) {
    failure->message +=
        "\nAfter a timeout, NCCL ends the rank that waited. To find the one that it "
        "waited for, run again with --trace DIR, and then rankwise explain DIR";
  }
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
