#include "engine/comm/threads/coordinator.h"

#include <fmt/format.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "engine/comm/peer_error.h"

namespace rankwise {
namespace {

using Clock = std::chrono::steady_clock;
using Stage = Collective::Stage;

/// A few times what it costs to sleep and be woken.
constexpr std::chrono::microseconds kSpin{300};

}  // namespace

int Coordinator::open_group(const std::string& name, const std::vector<int>& members, int rank) {
  const Lock lock(mutex_);
  auto& [numbers, opened_by] = groups_[{name, members}];
  const size_t turn = opened_by[rank]++;
  if (turn == numbers.size()) numbers.push_back(group_count_++);
  return numbers[turn];
}

std::shared_ptr<Collective> Coordinator::post(const Lane& lane, int members, int member,
                                              Operands operands) {
  Lock lock(mutex_);
  if (failure_) throw PeerError(failure_->message);
  auto& queue = pending_[lane];
  const auto next = std::ranges::partition_point(
      queue, [&](const auto& open) { return open->has_arrived(member); });
  auto collective =
      next != queue.end() ? *next : queue.emplace_back(std::make_shared<Collective>(members));
  if (!collective->record_arrival(member, std::move(operands))) return collective;
  queue.pop_front();
  if (queue.empty()) pending_.erase(lane);
  lock.unlock();

  if (!collective->plan()) {
    lock.lock();
    stop({.message = "ranks disagree on the arguments of a call", .in_transport = true}, lock);
    throw PeerError(failure_->message);
  }
  advance(*collective, collective->is_small() && collective->work() ? Stage::Done : Stage::Ready);
  return collective;
}

void Coordinator::wait(Collective& collective, Seconds timeout) {
  spin_past(collective, Stage::Pending);
  if (collective.stage == Stage::Pending) block_until_ready(collective, timeout);
  if (collective.work()) advance(collective, Stage::Done);
  spin_past(collective, Stage::Ready);
  if (collective.stage == Stage::Done) return;
  // Only the copying of the last slices is left, which nothing can hold up.
  Lock lock(mutex_);
  collective.advanced.wait(lock, [&] { return collective.stage == Stage::Done; });
}

void Coordinator::leave(const std::optional<Failure>& failure) {
  const Lock lock(mutex_);
  if (failure) stop(*failure, lock);
  --running_;
  stop_if_deadlocked(lock);
}

std::optional<Failure> Coordinator::failure() const {
  const Lock lock(mutex_);
  return failure_;
}

void Coordinator::advance(Collective& collective, Stage stage) {
  {
    const Lock lock(mutex_);
    collective.stage = stage;
    // They count as running from now on, however long they take to wake.
    blocked_ -= std::exchange(collective.blocked_ranks, 0);
  }
  collective.advanced.notify_all();
}

void Coordinator::spin_past(const Collective& collective, Stage stage) const {
  if (!spin_ || collective.stage != stage) return;
  const auto deadline = Clock::now() + kSpin;
  while (collective.stage == stage && Clock::now() < deadline) std::this_thread::yield();
}

void Coordinator::block_until_ready(Collective& collective, Seconds timeout) {
  Lock lock(mutex_);
  if (collective.stage != Stage::Pending) return;
  ++collective.blocked_ranks;
  ++blocked_;
  stop_if_deadlocked(lock);
  const auto entry = awaited_.insert(&collective);
  const bool woken = collective.advanced.wait_for(
      lock, timeout, [&] { return collective.stage != Stage::Pending || failure_; });
  awaited_.erase(entry);
  if (collective.stage != Stage::Pending) return;
  if (!woken) {
    const auto message = fmt::format("timed out after {:g} s of waiting", timeout.count());
    stop({.message = message, .in_transport = true}, lock);
  }
  throw PeerError(failure_->message);
}

void Coordinator::stop(const Failure& failure, const Lock& /*lock*/) {
  if (failure_) return;
  failure_ = failure;
  for (Collective* collective : awaited_) collective->advanced.notify_all();
}

void Coordinator::stop_if_deadlocked(const Lock& lock) {
  if (blocked_ == 0 || blocked_ < running_) return;
  stop({.message = "deadlock: every rank that still runs waits for another", .in_transport = true},
       lock);
}

}  // namespace rankwise
