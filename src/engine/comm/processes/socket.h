#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "common/files/descriptor.h"
#include "rankwise/launch.h"

namespace rankwise {

/// A stream socket that carries whole messages, for the two things that c10d's store cannot do:
/// listen on loopback alone, and tell a dead rank from a slow one.
class Socket : public Descriptor {
 public:
  using Descriptor::Descriptor;

  static std::pair<Socket, Socket> pair();
  /// Port 0 takes any free one. An empty address listens on every interface.
  static Socket listen(const std::string& address, int port);
  /// Tries until somebody listens there; not open if nobody did in time.
  static Socket connect(const std::string& host, int port, Seconds timeout);

  /// This end's numeric address and port.
  std::pair<std::string, int> endpoint() const;
  std::string peer_address() const;

  bool is_readable(Seconds within) const;
  Socket accept() const;
  /// A peer that is gone is no error here: `receive` tells.
  void send(std::string_view message) const;
  /// Nothing if the peer is gone, or if it announces more than `most` bytes.
  std::optional<std::string> receive(size_t most = std::string::npos) const;
};

}  // namespace rankwise
