#pragma once

#include <chrono>
#include <filesystem>
#include <memory>

#include "checker/explain/explain.h"
#include "rankwise/error.h"

namespace rankwise::check {

using Seconds = std::chrono::duration<double>;

/// The ranks of a run hung, or disagreed on a collective.
struct Hang : Error {
  explicit Hang(collective_log::Explanation found);
  std::shared_ptr<const collective_log::Explanation> explanation;
};

/// Follows the trace of one run.
class HangWatch {
 public:
  /// A rank that still runs may keep others waiting for as long as `timeout`.
  HangWatch(std::filesystem::path trace, Seconds timeout)
      : trace_(std::move(trace)), timeout_(timeout) {}

  /// Throws a `Hang` if the ranks have stood still for too long. May be called at any rate.
  void look();
  /// Of a run that failed. Throws a `Hang` if its collectives are why.
  void look_back() const;

 private:
  using Clock = std::chrono::steady_clock;

  std::filesystem::path trace_;
  Seconds timeout_;
  Clock::time_point looked_ = Clock::now();
  Clock::time_point moved_ = looked_;
  int64_t activity_ = 0;
};

}  // namespace rankwise::check
