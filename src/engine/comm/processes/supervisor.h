#pragma once

#include <functional>
#include <vector>

#include "engine/comm/outcome.h"
#include "engine/comm/processes/socket.h"

namespace rankwise {

// Each process rank holds a control socket: a socket on which it reports how its body ended. The
// kernel closes it if the rank dies, so a death is known at once, and a slow rank is never taken
// for dead.

void send_outcome(const Socket& control_socket, const Outcome& outcome);
/// Nothing if the other end is gone.
std::optional<Outcome> receive_outcome(const Socket& control_socket);

/// Waits until all ranks have succeeded, and returns rank 0's outcome; or until one fails, and
/// returns the failure that caused the others. `exit_reason` says what became of a rank that died.
Outcome supervise(const std::vector<Socket>& control_sockets,
                  const std::function<std::string(int rank)>& exit_reason);

}  // namespace rankwise
