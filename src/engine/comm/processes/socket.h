#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "rankwise/launch.h"

namespace rankwise {

/// An owned stream socket that carries whole messages.
class Socket {
 public:
  Socket() = default;
  explicit Socket(int descriptor) : descriptor_(descriptor) {}
  Socket(Socket&& other) noexcept : descriptor_(other.release()) {}
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();

  static std::pair<Socket, Socket> pair();
  /// Port 0 takes any free one. An empty address listens on every interface.
  static Socket listen(const std::string& address, int port);
  /// Tries until somebody listens there; not open if nobody did in time.
  static Socket connect(const std::string& host, int port, Seconds timeout);

  bool is_open() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }
  int release() { return std::exchange(descriptor_, -1); }
  /// This end's numeric address and port.
  std::pair<std::string, int> endpoint() const;

  bool is_readable(Seconds within) const;
  Socket accept() const;
  /// A peer that is gone is no error here: `receive` tells.
  void send(std::string_view message) const;
  /// Nothing if the peer is gone, or if it announces more than `most` bytes.
  std::optional<std::string> receive(size_t most = std::string::npos) const;

 private:
  int descriptor_ = -1;
};

/// Whether only this machine can reach a numeric address.
bool is_loopback(std::string_view address);

}  // namespace rankwise
