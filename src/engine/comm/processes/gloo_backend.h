#pragma once

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <limits>
#include <string>

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace rankwise {

/// The one tag above this carries the collectives that are made of messages.
constexpr int kLastTag = std::numeric_limits<int>::max() - 1;

/// Joins a Gloo group, listening on `address`, or on GLOO_SOCKET_IFNAME if that is empty.
c10::intrusive_ptr<c10d::Backend> gloo_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                               int rank, int size, const std::string& address,
                                               std::chrono::milliseconds timeout);

}  // namespace rankwise
