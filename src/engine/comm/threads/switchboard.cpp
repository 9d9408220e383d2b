#include "engine/comm/threads/switchboard.h"

#include <fmt/format.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "engine/comm/peer_error.h"

namespace rankwise {
namespace {

using Clock = std::chrono::steady_clock;
using Stage = Meeting::Stage;

/// A few times what it costs to sleep and be woken.
constexpr std::chrono::microseconds kSpin{300};

}  // namespace

int Switchboard::open_group(const std::string& name, const std::vector<int>& members, int rank) {
  const Lock lock(mutex_);
  auto& [numbers, opened_by] = groups_[{name, members}];
  const size_t turn = opened_by[rank]++;
  if (turn == numbers.size()) numbers.push_back(group_count_++);
  return numbers[turn];
}

std::shared_ptr<Meeting> Switchboard::post(const Lane& lane, int seats, int seat, Offer offer) {
  Lock lock(mutex_);
  if (failure_) throw PeerError(failure_->message);
  auto& queue = gathering_[lane];
  const auto next =
      std::ranges::partition_point(queue, [&](const auto& open) { return open->is_taken(seat); });
  auto meeting = next != queue.end() ? *next : queue.emplace_back(std::make_shared<Meeting>(seats));
  if (!meeting->take(seat, std::move(offer))) return meeting;
  queue.pop_front();
  if (queue.empty()) gathering_.erase(lane);
  lock.unlock();

  if (!meeting->plan()) {
    lock.lock();
    stop({.message = "ranks disagree on the arguments of a call", .in_transport = true}, lock);
    throw PeerError(failure_->message);
  }
  advance(*meeting, meeting->is_small() && meeting->work() ? Stage::Done : Stage::Ready);
  return meeting;
}

void Switchboard::wait(Meeting& meeting, Seconds timeout) {
  spin_past(meeting, Stage::Gathering);
  if (meeting.stage == Stage::Gathering) block_until_ready(meeting, timeout);
  if (meeting.work()) advance(meeting, Stage::Done);
  spin_past(meeting, Stage::Ready);
  if (meeting.stage == Stage::Done) return;
  // Only the copying of the last slices is left, which nothing can hold up.
  Lock lock(mutex_);
  meeting.advanced.wait(lock, [&] { return meeting.stage == Stage::Done; });
}

void Switchboard::leave(const std::optional<Failure>& failure) {
  const Lock lock(mutex_);
  if (failure) stop(*failure, lock);
  --running_;
  stop_if_deadlocked(lock);
}

std::optional<Failure> Switchboard::failure() const {
  const Lock lock(mutex_);
  return failure_;
}

void Switchboard::advance(Meeting& meeting, Stage stage) {
  {
    const Lock lock(mutex_);
    meeting.stage = stage;
    // They count as running from now on, however long they take to wake.
    blocked_ -= std::exchange(meeting.blocked_ranks, 0);
  }
  meeting.advanced.notify_all();
}

void Switchboard::spin_past(const Meeting& meeting, Stage stage) const {
  if (!spin_ || meeting.stage != stage) return;
  const auto deadline = Clock::now() + kSpin;
  while (meeting.stage == stage && Clock::now() < deadline) std::this_thread::yield();
}

void Switchboard::block_until_ready(Meeting& meeting, Seconds timeout) {
  Lock lock(mutex_);
  if (meeting.stage != Stage::Gathering) return;
  ++meeting.blocked_ranks;
  ++blocked_;
  stop_if_deadlocked(lock);
  const auto entry = awaited_.insert(&meeting);
  const bool woken = meeting.advanced.wait_for(
      lock, timeout, [&] { return meeting.stage != Stage::Gathering || failure_; });
  awaited_.erase(entry);
  if (meeting.stage != Stage::Gathering) return;
  if (!woken) {
    const auto message = fmt::format("timed out after {:g} s of waiting", timeout.count());
    stop({.message = message, .in_transport = true}, lock);
  }
  throw PeerError(failure_->message);
}

void Switchboard::stop(const Failure& failure, const Lock& /*lock*/) {
  if (failure_) return;
  failure_ = failure;
  for (Meeting* meeting : awaited_) meeting->advanced.notify_all();
}

void Switchboard::stop_if_deadlocked(const Lock& lock) {
  if (blocked_ == 0 || blocked_ < running_) return;
  stop({.message = "deadlock: every rank that still runs waits for another", .in_transport = true},
       lock);
}

}  // namespace rankwise
