#include "engine/comm/processes/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <memory>
#include <thread>

#include "common/base/fail.h"
#include "common/base/text.h"

namespace rankwise {
namespace {

using Clock = std::chrono::steady_clock;
using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

/// The longest pause in the middle of a message, or of one attempt to connect.
constexpr timeval kPatience = {.tv_sec = 5};

Addresses resolve(const std::string& host, int port) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    fail("cannot find host '{}': {}", printable(host), gai_strerror(error));
  }
  return {found, freeaddrinfo};
}

/// `query` is getsockname or getpeername.
std::pair<std::string, int> numeric(const Socket& socket,
                                    int (*query)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = sizeof storage;
  if (query(socket.get(), address, &length) != 0)
    fail("lost a connection: {}", std::strerror(errno));
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(address, length, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  std::string_view text = host.data();
  constexpr std::string_view kIpv4InIpv6 = "::ffff:";
  if (text.starts_with(kIpv4InIpv6)) text.remove_prefix(kIpv4InIpv6.size());
  return {std::string(text), std::stoi(port.data())};
}

template <typename T>
void set(const Socket& socket, int level, int option, T value) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

Socket tuned(Socket socket) {
  set(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set(socket, SOL_SOCKET, SO_RCVTIMEO, kPatience);
  set(socket, SOL_SOCKET, SO_SNDTIMEO, kPatience);
  // A host that vanishes closes nothing; the kernel gives up on it after a minute.
  set(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set(socket, IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set(socket, IPPROTO_TCP, TCP_KEEPINTVL, 10);
  set(socket, IPPROTO_TCP, TCP_KEEPCNT, 5);
  return socket;
}

Socket open_for(const addrinfo& address) {
  return Socket(::socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
}

/// Repeats a partial `send` or `recv` until all bytes have moved, or none can.
template <typename Move>
bool move_all(size_t bytes, Move move) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t moved = move(done, bytes - done);
    if (moved == 0 || (moved < 0 && errno != EINTR)) return false;
    done += std::max<ssize_t>(moved, 0);
  }
  return true;
}

}  // namespace

std::pair<Socket, Socket> Socket::pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail("cannot open a socket: {}", std::strerror(errno));
  }
  return {Socket(ends[0]), Socket(ends[1])};
}

Socket Socket::listen(const std::string& address, int port) {
  int error = 0;
  for (const auto& host :
       address.empty() ? std::vector<std::string>{"::", "0.0.0.0"} : std::vector{address}) {
    const auto found = resolve(host, port);
    Socket socket = open_for(*found);
    set(socket, SOL_SOCKET, SO_REUSEADDR, 1);
    set(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (bind(socket.get(), found->ai_addr, found->ai_addrlen) == 0 &&
        ::listen(socket.get(), SOMAXCONN) == 0) {
      return socket;
    }
    error = errno;
  }
  fail("cannot listen on port {}: {}", port, std::strerror(error));
}

Socket Socket::connect(const std::string& host, int port, Seconds timeout) {
  const auto deadline = Clock::now() + timeout;
  const auto found = resolve(host, port);
  do {
    for (const addrinfo* address = found.get(); address != nullptr; address = address->ai_next) {
      Socket socket = tuned(open_for(*address));
      if (::connect(socket.get(), address->ai_addr, address->ai_addrlen) == 0) return socket;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  } while (Clock::now() < deadline);
  return {};
}

std::pair<std::string, int> Socket::endpoint() const { return numeric(*this, getsockname); }

std::string Socket::peer_address() const { return numeric(*this, getpeername).first; }

bool Socket::is_readable(Seconds within) const {
  pollfd watched = {.fd = get(), .events = POLLIN};
  return poll(&watched, 1, static_cast<int>(std::clamp(within.count(), 0.0, 1e6) * 1000)) > 0;
}

Socket Socket::accept() const {
  return tuned(Socket(accept4(get(), nullptr, nullptr, SOCK_CLOEXEC)));
}

void Socket::send(std::string_view message) const {
  const uint64_t length = message.size();
  std::string bytes(reinterpret_cast<const char*>(&length), sizeof length);
  bytes += message;
  move_all(bytes.size(), [&](size_t at, size_t count) {
    return ::send(get(), bytes.data() + at, count, MSG_NOSIGNAL);
  });
}

std::optional<std::string> Socket::receive(size_t most) const {
  const auto read = [&](char* to, size_t bytes) {
    return move_all(bytes, [&](size_t at, size_t count) { return recv(get(), to + at, count, 0); });
  };
  uint64_t length = 0;
  if (!read(reinterpret_cast<char*>(&length), sizeof length) || length > most) return std::nullopt;
  std::string message(length, '\0');
  if (!read(message.data(), length)) return std::nullopt;
  return message;
}

}  // namespace rankwise
