#include "checker/trace/frames.h"

#include <algorithm>
#include <charconv>
#include <sstream>

#include "common/base/text.h"

namespace rankwise::collective_log {
namespace {

std::string_view place_of(std::string_view text) { return text.substr(0, text.rfind(" in ")); }

Frame parse_frame(std::string_view text) {
  Frame frame{.text = text};
  if (const size_t tab = text.find_last_not_of("0123456789 ");
      tab != text.npos && text[tab] == '\t') {
    frame.text = text.substr(0, tab);
    std::istringstream numbers{std::string(text.substr(tab))};
    numbers >> frame.loop.first >> frame.loop.last;
    for (LineRange lines; numbers >> lines.first >> lines.last;)
      frame.alternatives.push_back(lines);
  }
  const std::string_view place = place_of(frame.text);
  frame.function = frame.text.substr(std::min(place.size() + 4, frame.text.size()));
  if (frame.function.ends_with(kViaTorch)) frame.function.remove_suffix(kViaTorch.size());
  const size_t colon = place.rfind(':');
  frame.file = place.substr(0, colon);
  const std::string_view number = place.substr(colon + 1);
  std::from_chars(number.data(), number.data() + number.size(), frame.line);
  return frame;
}

}  // namespace

std::vector<Frame> parse_frames(std::string_view frames) {
  std::vector<Frame> parsed;
  while (!frames.empty()) {
    const std::string_view line = frames.substr(0, frames.find('\n'));
    parsed.push_back(parse_frame(line));
    frames.remove_prefix(std::min(frames.size(), line.size() + 1));
  }
  return parsed;
}

std::string where(std::string_view frames) {
  const auto parsed = parse_frames(frames);
  if (parsed.empty()) return "unknown";
  const auto own = std::ranges::find_if(parsed, [](const Frame& frame) {
    return frame.file.find("/site-packages/") == frame.file.npos &&
           frame.file.find("/dist-packages/") == frame.file.npos;
  });
  const std::string_view place = place_of((own == parsed.end() ? parsed.front() : *own).text);
  return printable(place.substr(place.rfind('/') + 1));
}

}  // namespace rankwise::collective_log
