#include "checker/trace/listeners.h"

#include <algorithm>
#include <mutex>

namespace rankwise::collective_log {

struct Subscription::Listeners {
  std::mutex mutex;
  std::vector<std::shared_ptr<const Listener>> listeners;
};

namespace {

thread_local std::shared_ptr<Subscription::Listeners> thread_listeners;

const std::shared_ptr<Subscription::Listeners>& rank_listeners() {
  // Never destroyed: a listener may belong to an interpreter that is gone by then.
  static const auto* of_process = new auto(std::make_shared<Subscription::Listeners>());
  return thread_listeners ? thread_listeners : *of_process;
}

}  // namespace

void TracedCall::enter(const std::shared_ptr<Writer>& log, const Call& call) {
  entries_.emplace_back(log, log->begin(call));
}

void TracedCall::mark(Status status, std::string_view error) const {
  for (const auto& [log, position] : entries_) log->mark(position, status, error);
}

void TracedCall::set_source(int local_rank) const {
  for (const auto& [log, position] : entries_) log->set_source(position, local_rank);
}

TracedCall announce(const Call& call) {
  std::unique_lock lock(rank_listeners()->mutex);
  const auto listeners = rank_listeners()->listeners;
  lock.unlock();
  TracedCall traced_call;
  for (const auto& listener : listeners) (*listener)(call, traced_call);
  return traced_call;
}

void listen_by_thread() { thread_listeners = std::make_shared<Subscription::Listeners>(); }

bool listens_by_thread() { return thread_listeners != nullptr; }

Subscription::Subscription(Listener listener)
    : listeners_(rank_listeners()), listener_(std::make_shared<Listener>(std::move(listener))) {
  const std::scoped_lock lock(listeners_->mutex);
  listeners_->listeners.push_back(listener_);
}

Subscription::~Subscription() {
  const std::scoped_lock lock(listeners_->mutex);
  std::erase(listeners_->listeners, listener_);
}

}  // namespace rankwise::collective_log
