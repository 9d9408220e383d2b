#pragma once

#include <chrono>
#include <string>

namespace rankwise::cli {

/// One line on standard error. On a terminal it is redrawn; elsewhere it is printed now and then.
class ProgressLine {
 public:
  ~ProgressLine() { clear(); }

  /// Shows `text`, with a bar and the time left, when `done` of `total` units of work are.
  void show(const std::string& text, double done, double total);
  /// Makes way for other output.
  void clear() const;

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point first_shown_, last_printed_;
  double first_done_ = -1;
};

}  // namespace rankwise::cli
