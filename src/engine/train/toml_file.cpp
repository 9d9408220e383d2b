// Header-only, so that an installed Rankwise needs no further library.
#define TOML_HEADER_ONLY 1
#define TOML_ENABLE_FORMATTERS 0
#define TOML_MAX_NESTED_VALUES 16
#include <toml++/toml.h>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/text_file.h"
#include "engine/train/settings.h"

namespace rankwise {
namespace {

constexpr int64_t kMostBytes = 1 << 16;

/// No setting is a table or a date, so those need only be of no setting's type.
nlohmann::json json_of(const toml::node& node) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* whole = node.as_integer()) return whole->get();
  if (const auto* real = node.as_floating_point()) return real->get();
  if (const auto* flag = node.as_boolean()) return flag->get();
  if (!node.is_array()) return nlohmann::json::object();
  auto list = nlohmann::json::array();
  for (const toml::node& item : *node.as_array()) list.push_back(json_of(item));
  return list;
}

}  // namespace

nlohmann::json read_toml(const std::filesystem::path& path) {
  const std::string where = printable(path.string());
  if (std::error_code error; std::filesystem::file_size(path, error) > kMostBytes && !error) {
    fail("{} is larger than the {} that a config may be. Is it the right file?", where,
         human_bytes(kMostBytes));
  }
  try {
    auto values = nlohmann::json::object();
    for (const auto& [key, node] : toml::parse(read_text(path))) {
      values[std::string(key.str())] = json_of(node);
    }
    return values;
  } catch (const toml::parse_error& error) {
    fail("{}, line {}: {}. A config is TOML in UTF-8, with lines such as: layout = \"dp=2\"", where,
         error.source().begin.line, printable(error.description()));
  }
}

}  // namespace rankwise
