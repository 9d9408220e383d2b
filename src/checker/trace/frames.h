#pragma once

#include <string>
#include <string_view>
#include <vector>

// A call's frames are lines "file:line in function", innermost first. After a tab, a line may go on
// with pairs of line numbers: those of `Frame::loop`, and then those of each of its `alternatives`.
namespace rankwise::collective_log {

/// Ends a frame that only set torch going, as `loss.backward()` does. Torch decides what is sent,
/// so that frame and those outside it are no part of a call's site.
constexpr std::string_view kViaTorch = " (via torch)";

struct LineRange {
  int first = 0;
  int last = 0;
  bool contains(int line) const { return first > 0 && first <= line && line <= last; }
};

struct Frame {
  /// "/app/train.py:41 in step"
  std::string_view text;
  std::string_view file;
  int line = 0;
  std::string_view function;
  /// The innermost loop of its function that the line lies in, if the tracer could tell.
  LineRange loop;
  /// The other branches of the `if` statements that the line lies in.
  std::vector<LineRange> alternatives;
};

std::vector<Frame> parse_frames(std::string_view frames);

/// "train.py:41": the innermost frame, and outside installed packages if there is such a one.
std::string where(std::string_view frames);

}  // namespace rankwise::collective_log
