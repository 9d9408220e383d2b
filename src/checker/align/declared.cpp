#include "checker/align/declared.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <sstream>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/sharding/shares.h"

namespace rankwise {
namespace {

[[noreturn]] void refuse(const std::string& rule) {
  fail(
      "cannot read --place {}: write GLOB=DIM[,blocks=B][,ranks=N][,stride=S], such as "
      "'*.qkv.weight=0,blocks=3'",
      printable(rule));
}

int parse_number(std::string_view text, int least, const std::string& rule) {
  int number = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(std::to_address(text.begin()), end, number);
  if (parsed.ec != std::errc() || parsed.ptr != end || number < least) refuse(rule);
  return number;
}

}  // namespace

Declarations::Declarations(const std::vector<std::string>& rules) {
  for (const std::string& text : rules) {
    const size_t equals = text.find('=');
    if (equals == 0 || equals == std::string::npos) refuse(text);
    Rule rule{.glob = NameRules({text.substr(0, equals)}, {})};
    std::istringstream parts(text.substr(equals + 1));
    std::string part;
    std::getline(parts, part, ',');
    rule.dim = parse_number(part, 0, text);
    while (std::getline(parts, part, ',')) {
      int* field = part.starts_with("blocks=")   ? &rule.blocks
                   : part.starts_with("ranks=")  ? &rule.ranks
                   : part.starts_with("stride=") ? &rule.stride
                                                 : nullptr;
      if (field == nullptr) refuse(text);
      *field = parse_number(std::string_view(part).substr(part.find('=') + 1), 1, text);
    }
    rules_.push_back(std::move(rule));
  }
}

bool Declarations::mention(const std::string& name) const {
  return std::ranges::any_of(rules_, [&](const Rule& rule) { return rule.glob.ignores(name); });
}

std::optional<Shard> Declarations::shard(const std::string& name, int rank, const Shape& local,
                                         const Shape& whole) const {
  for (const Rule& rule : rules_) {
    if (!rule.glob.ignores(name)) continue;
    if (local.size() != whole.size() || rule.dim >= std::ssize(whole) ||
        whole[rule.dim] % rule.blocks != 0 || local[rule.dim] == 0) {
      return std::nullopt;
    }
    const double implied = static_cast<double>(whole[rule.dim]) / local[rule.dim];
    const int ranks = rule.ranks > 0 ? rule.ranks : static_cast<int>(std::lround(implied));
    if (ranks < 1) return std::nullopt;
    const Split split{.axis = {ranks, rule.stride}, .dim = rule.dim, .blocks = rule.blocks};
    Shard shard = narrowed(whole_shard(whole), split, split.axis.coordinate(rank));
    if (shard.local_shape() != local) return std::nullopt;
    return shard;
  }
  return std::nullopt;
}

}  // namespace rankwise
