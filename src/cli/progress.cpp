#include "cli/progress.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cmath>

namespace rankwise::cli {
namespace {

bool on_terminal() { return isatty(STDERR_FILENO) != 0; }

std::string clock_time(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace

void ProgressLine::show(const std::string& text, double done, double total) {
  const auto now = Clock::now();
  if (first_done_ < 0) {
    first_done_ = done;
    first_shown_ = last_printed_ = now;
  }
  constexpr int kCells = 12;
  const auto filled = static_cast<size_t>(kCells * done / total);
  std::string line = fmt::format("[{:<{}}] {}", std::string(filled, '#'), kCells, text);
  if (done > first_done_) {
    const std::chrono::duration<double> elapsed = now - first_shown_;
    line += fmt::format("  {} left",
                        clock_time(elapsed.count() * (total - done) / (done - first_done_)));
  }
  if (on_terminal()) {
    // A line that wraps could not be redrawn.
    if (winsize size{}; ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0) {
      line = line.substr(0, size.ws_col - 1);
    }
    fmt::print(stderr, "\r{}\x1b[K", line);
  } else if (now - last_printed_ >= std::chrono::seconds(5) || done == total) {
    fmt::print(stderr, "{}\n", line);
    last_printed_ = now;
  }
}

void ProgressLine::clear() const {
  if (on_terminal()) std::fputs("\r\x1b[K", stderr);
}

}  // namespace rankwise::cli
