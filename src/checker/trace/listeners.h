#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "checker/trace/writer.h"

namespace rankwise::collective_log {

/// A call's entries in the logs that hold it. Any thread may update them.
class TracedCall {
 public:
  void enter(const std::shared_ptr<Writer>& log, const Call& call);
  void mark(Status status, std::string_view error = {}) const;
  void set_source(int local_rank) const;
  bool empty() const { return entries_.empty(); }

 private:
  std::vector<std::pair<std::shared_ptr<Writer>, Writer::Position>> entries_;
};

using Listener = std::function<void(const Call&, TracedCall&)>;

/// Tells every listener of the calling rank, before the call starts.
TracedCall announce(const Call& call);

/// Gives the calling thread listeners of its own, in place of the process's: it is a rank.
void listen_by_thread();
bool listens_by_thread();

/// While it lives, `listener` hears the calls of the rank that made it.
class Subscription {
 public:
  explicit Subscription(Listener listener);
  ~Subscription();
  Subscription(const Subscription&) = delete;
  Subscription& operator=(const Subscription&) = delete;

  struct Listeners;

 private:
  std::shared_ptr<Listeners> listeners_;
  std::shared_ptr<const Listener> listener_;
};

}  // namespace rankwise::collective_log
