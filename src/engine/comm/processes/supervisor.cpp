#include "engine/comm/processes/supervisor.h"

#include <poll.h>

#include <chrono>

namespace rankwise {
namespace {

using Clock = std::chrono::steady_clock;

constexpr char kSucceeded = 'S';
constexpr char kFailed = 'F';
constexpr char kFailedInTransport = 'T';

/// How long a failure in the transport waits for news of its cause, such as a peer's death.
constexpr std::chrono::milliseconds kGrace{500};

}  // namespace

void send_outcome(const Socket& control_socket, const Outcome& outcome) {
  const auto& failure = outcome.failure;
  control_socket.send(failure ? (failure->in_transport ? kFailedInTransport : kFailed) +
                                    failure->message
                              : kSucceeded + outcome.result);
}

std::optional<Outcome> receive_outcome(const Socket& control_socket) {
  const auto message = control_socket.receive();
  if (!message || message->empty()) return std::nullopt;
  if (message->front() == kSucceeded) return Outcome{.result = message->substr(1)};
  return Outcome{.failure = Failure{message->substr(1), message->front() == kFailedInTransport}};
}

Outcome supervise(const std::vector<Socket>& control_sockets,
                  const std::function<std::string(int rank)>& exit_reason) {
  std::vector<pollfd> watched;
  watched.reserve(control_sockets.size());
  for (const auto& control_socket : control_sockets)
    watched.push_back({control_socket.get(), POLLIN});

  Outcome verdict;
  Clock::time_point deadline;
  for (size_t running = control_sockets.size(); running > 0;) {
    if (verdict.failure && Clock::now() > deadline) break;
    if (poll(watched.data(), watched.size(), verdict.failure ? 20 : -1) <= 0) continue;
    for (int rank = 0; rank < std::ssize(watched); ++rank) {
      if (watched[rank].revents == 0) continue;
      watched[rank].fd = -1;
      --running;
      auto outcome = receive_outcome(control_sockets[rank]);
      if (!outcome) return {.failure = Failure{exit_reason(rank), true}};
      if (!outcome->failure) {
        if (rank == 0) verdict.result = std::move(outcome->result);
      } else if (!outcome->failure->in_transport) {
        return *outcome;
      } else if (!verdict.failure) {
        verdict.failure = outcome->failure;
        deadline = Clock::now() + kGrace;
      }
    }
  }
  return verdict;
}

}  // namespace rankwise
