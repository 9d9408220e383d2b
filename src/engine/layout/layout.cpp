#include "rankwise/layout.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>
#include <vector>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "rankwise/placement.h"

namespace rankwise {
namespace {

constexpr int kLargestCount = 1 << 20;

std::vector<std::string> words_for(bool /*unused*/) { return {"0", "1"}; }
std::vector<std::string> words_for(TensorMode /*unused*/) { return {"1d", "2d", "2.5d", "3d"}; }
std::vector<std::string> words_for(Schedule /*unused*/) { return {"1f1b", "gpipe", "zero_bubble"}; }

/// Calls `visit(key, member)` for every key, in the order in which a layout is written.
void for_each_key(const auto& visit) {
  visit("dp", &Layout::dp);
  visit("cp", &Layout::cp);
  visit("pp", &Layout::pp);
  visit("tp", &Layout::tp);
  visit("mode", &Layout::mode);
  visit("depth", &Layout::depth);
  visit("sp", &Layout::sp);
  visit("ep", &Layout::ep);
  visit("microbatches", &Layout::microbatches);
  visit("chunks", &Layout::chunks);
  visit("schedule", &Layout::schedule);
  visit("overlap", &Layout::overlap);
  visit("scatter", &Layout::scatter);
  visit("balance", &Layout::balance);
  visit("recompute", &Layout::recompute);
  visit("zero", &Layout::zero);
  visit("zero_group", &Layout::zero_group);
}

void read_value(std::string_view key, std::string_view word, int& value) {
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  const Range allowed = key == "zero" ? Range{0, 4} : Range{1, kLargestCount + 1};
  if (error != std::errc() || end != word.data() + word.size() || value < allowed.begin ||
      value >= allowed.end) {
    fail("layout: {}={} is not a {}. Give a whole number from {} to {}.", key, printable(word),
         key == "zero" ? "stage" : "count", allowed.begin, with_commas(allowed.end - 1));
  }
}

template <typename Choice>
void read_value(std::string_view key, std::string_view word, Choice& value) {
  const auto words = words_for(value);
  const auto found = std::ranges::find(words, word);
  if (found == words.end()) {
    fail("layout: {}={} is not known. Give one of {}.", key, printable(word),
         fmt::join(words, ", "));
  }
  value = static_cast<Choice>(found - words.begin());
}

std::string word_of(int value) { return std::to_string(value); }
std::string word_of(auto choice) { return words_for(choice)[static_cast<size_t>(choice)]; }

std::string trimmed_lower(std::string_view text) {
  const size_t first = std::min(text.find_first_not_of(" \t\r\n"), text.size());
  return lower_case(text.substr(first, text.find_last_not_of(" \t\r\n") + 1 - first));
}

void read_pair(Layout& layout, const std::string& key, const std::string& word) {
  std::vector<std::string> keys;
  for_each_key([&](const char* name, auto member) {
    keys.emplace_back(name);
    if (key == name) read_value(key, word, layout.*member);
  });
  if (std::ranges::count(keys, key) > 0) return;
  const auto near = nearest(key, keys);
  fail("layout: there is no key '{}'. {}The keys are {}.", printable(key),
       near ? fmt::format("Did you mean '{}'? ", *near) : "", fmt::join(keys, ", "));
}

}  // namespace

Layout Layout::parse(std::string_view text) {
  Layout layout;
  std::set<std::string> seen;
  while (!text.empty()) {
    const std::string pair = trimmed_lower(text.substr(0, text.find(',')));
    text.remove_prefix(std::min(text.find(','), text.size() - 1) + 1);
    if (pair.empty()) continue;
    const size_t equals = pair.find('=');
    if (equals == std::string::npos) {
      fail("layout: '{}' is not key=value. Write pairs joined by commas, such as dp=2,tp=2.",
           printable(pair));
    }
    const std::string key = trimmed_lower(pair.substr(0, equals));
    read_pair(layout, key, trimmed_lower(pair.substr(equals + 1)));
    if (!seen.insert(key).second) fail("layout: {} is given twice. Keep one.", key);
  }
  if (static_cast<double>(layout.dp) * layout.cp * layout.pp * layout.tp > kLargestCount) {
    fail(
        "layout: dp={} * cp={} * pp={} * tp={} is more than the limit of {} ranks. Lower one of "
        "them.",
        layout.dp, layout.cp, layout.pp, layout.tp, with_commas(kLargestCount));
  }
  return layout;
}

std::string Layout::text() const {
  std::vector<std::string> pairs;
  for_each_key([&](const char* key, auto member) {
    if (this->*member == Layout{}.*member) return;
    pairs.push_back(fmt::format("{}={}", key, word_of(this->*member)));
  });
  return pairs.empty() ? "dp=1" : fmt::to_string(fmt::join(pairs, ","));
}

}  // namespace rankwise
