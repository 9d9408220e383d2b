#include "checker/align/name_rules.h"

#include <fnmatch.h>

#include <algorithm>
#include <regex>
#include <utility>

#include "common/base/fail.h"
#include "common/base/text.h"

namespace rankwise {
namespace {

/// std::regex recurses once for each character.
constexpr size_t kLongestName = 2000;

bool matches(const std::string& glob, const std::string& name) {
  return glob == name || fnmatch(glob.c_str(), name.c_str(), 0) == 0;
}

/// Turns sed's and Python's \1 into $1, and \. into a dot.
std::string replacement_from(std::string_view text) {
  std::string replacement;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\\' && i + 1 < text.size()) {
      ++i;
      if (text[i] >= '0' && text[i] <= '9') replacement += "$0";
    }
    replacement += text[i];
  }
  return replacement;
}

}  // namespace

struct NameRules::Rename {
  std::string rule;
  std::regex pattern;
  std::string replacement;

  std::string operator()(const std::string& name) const {
    if (name.size() > kLongestName) {
      fail("--rename takes names of up to {} bytes, and \"{}...\" is longer", kLongestName,
           printable(name.substr(0, 60)));
    }
    return std::regex_replace(name, pattern, replacement);
  }
};

NameRules::NameRules(std::vector<std::string> ignore, const std::vector<std::string>& rename)
    : ignore_(std::move(ignore)) {
  for (const std::string& rule : rename) {
    // The last one, as the expression may hold a lookahead, "(?=".
    const size_t equals = rule.rfind('=');
    if (equals == std::string::npos || equals == 0) {
      fail(R"(--rename "{}" is not REGEX=TEXT, such as '^layers\.=h.')", printable(rule));
    }
    try {
      rename_.push_back(std::make_shared<Rename>(Rename{
          rule, std::regex(rule.substr(0, equals)), replacement_from(rule.substr(equals + 1))}));
    } catch (const std::regex_error& error) {
      fail("--rename \"{}\" has no valid regular expression before its \"=\": {}", printable(rule),
           error.what());
    }
  }
}

bool NameRules::ignores(const std::string& name) const {
  return std::ranges::any_of(ignore_, [&](const auto& glob) { return matches(glob, name); });
}

std::string NameRules::renamed(std::string name) const {
  for (const auto& rename : rename_) name = (*rename)(name);
  return name;
}

std::vector<std::string> NameRules::idle_rules(const std::vector<std::string>& names) const {
  std::vector<std::string> notes;
  std::vector<std::string> current = names;
  for (const auto& rename : rename_) {
    const std::vector<std::string> before = current;
    for (std::string& name : current) name = (*rename)(name);
    if (current == before) {
      notes.push_back(fmt::format("--rename '{}' changes no name", rename->rule));
    }
  }
  current.insert(current.end(), names.begin(), names.end());
  for (const std::string& glob : ignore_) {
    if (std::ranges::none_of(current, [&](const auto& name) { return matches(glob, name); })) {
      notes.push_back(fmt::format("--ignore '{}' matches no name", glob));
    }
  }
  return notes;
}

}  // namespace rankwise
