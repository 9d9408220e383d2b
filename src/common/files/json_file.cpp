#include "common/files/json_file.h"

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/mapped_file.h"
#include "common/files/text_file.h"

namespace rankwise {
namespace {

/// Checks the nesting, and turns the words that only Python writes into null.
std::string as_standard_json(std::string_view text, const std::string& what) {
  std::string standard;
  standard.reserve(text.size());
  int depth = 0;
  bool in_string = false;
  while (!text.empty()) {
    const char next = text.front();
    size_t length = 1;
    if (next == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (next == '\\') length = std::min<size_t>(2, text.size());
    } else if (next == '[' || next == '{') {
      if (++depth > kMaxJsonDepth) fail("{} nests deeper than {} levels", what, kMaxJsonDepth);
    } else if (next == ']' || next == '}') {
      --depth;
    } else if (next == '\0') {
      // The parser would take it for the end, and ignore the rest.
      fail(
          "{} is not valid JSON: it has a zero byte at position {}. If it is UTF-16, save it as "
          "UTF-8",
          what, standard.size());
    } else if (text.starts_with("NaN") || text.starts_with("Infinity") ||
               text.starts_with("-Infinity")) {
      standard += "null";
      text.remove_prefix(text.find(next == 'N' ? "aN" : "ty") + 2);
      continue;
    }
    standard += text.substr(0, length);
    text.remove_prefix(length);
  }
  return standard;
}

/// The library's message, without its error code and with no more than a line of the input.
std::string reason_of(const nlohmann::json::exception& error) {
  const std::string_view message = error.what();
  return printable(message.substr(message.find("] ") + 2, 240));
}

}  // namespace

nlohmann::json parse_json(std::string_view text, const std::string& what) {
  if (std::ssize(text) > kMaxJsonBytes) {
    fail("{} is larger than {}, the limit for JSON", what, human_bytes(kMaxJsonBytes));
  }
  const std::string standard = as_standard_json(text, what);
  try {
    return nlohmann::json::parse(standard);
  } catch (const nlohmann::json::exception& error) {
    const auto* syntax = dynamic_cast<const nlohmann::json::parse_error*>(&error);
    if (syntax != nullptr && syntax->byte > standard.size()) {
      fail("{} is truncated: its JSON breaks off after {}. Copy or download it again", what,
           counted(std::ssize(text), "byte"));
    }
    fail("{} is not valid JSON: {}", what, reason_of(error));
  }
}

nlohmann::json read_json(const std::filesystem::path& path) {
  const std::string text = read_text(path, kMaxJsonBytes);
  const Bytes file{.data = text, .name = printable(path.string())};
  refuse_failed_download(file);
  return parse_json(text, file.name);
}

const nlohmann::json& member(const nlohmann::json& object, const std::string& key,
                             nlohmann::json::value_t type, const std::string& what) {
  const auto found = object.find(key);
  if (found == object.end() || found->type() != type) {
    const bool count = type == nlohmann::json::value_t::number_unsigned;
    fail("{} lacks \"{}\" as {}{}", what, printable(key),
         count ? "a whole, non-negative " : "a JSON ", nlohmann::json(type).type_name());
  }
  return *found;
}

std::vector<int64_t> counts_of(const nlohmann::json& array, const std::string& what) {
  if (!array.is_array()) fail("{} is not a JSON array", what);
  std::vector<int64_t> counts;
  for (const auto& item : array) {
    if (!item.is_number_unsigned() || item.get<int64_t>() < 0) {
      fail("{} holds {}, where a whole number from 0 to 2^63 is needed", what,
           printable(item.dump().substr(0, 40)));
    }
    counts.push_back(item.get<int64_t>());
  }
  return counts;
}

}  // namespace rankwise
