#pragma once

#include <cstdint>
#include <cstdio>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace rankwise {

/// Users' text made safe for a terminal: control characters, bidirectional ones too, and invalid
/// UTF-8 become \xNN.
std::string printable(std::string_view text);

/// The candidate that `word` is most likely a slip for, if any is near enough.
std::optional<std::string> nearest(std::string_view word,
                                   const std::vector<std::string>& candidates);

/// Changes only A to Z.
std::string lower_case(std::string_view text);

/// "1,234,567"
std::string with_commas(int64_t number);

/// "12.5 MB"
std::string human_bytes(int64_t bytes);

/// "1 rank", "2 ranks"
std::string counted(int64_t number, std::string_view noun);

/// Colours text for one stream, and only if that is a terminal and NO_COLOR is not set.
class Palette {
 public:
  Palette() = default;
  explicit Palette(std::FILE* stream);

  std::string good(std::string_view text) const { return paint("1;32", text); }
  std::string bad(std::string_view text) const { return paint("1;31", text); }
  std::string unsure(std::string_view text) const { return paint("1;33", text); }
  std::string bold(std::string_view text) const { return paint("1", text); }
  std::string faint(std::string_view text) const { return paint("2", text); }

 private:
  std::string paint(std::string_view code, std::string_view text) const;
  bool enabled_ = false;
};

}  // namespace rankwise
