#include "checker/trace/call.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <span>
#include <tuple>

#include "common/base/text.h"

namespace rankwise::collective_log {
namespace {

constexpr size_t kMostListed = 8;

std::string abridged(std::vector<std::string> items, std::string_view separator) {
  if (items.size() > kMostListed) {
    items.resize(kMostListed);
    items.emplace_back("...");
  }
  return fmt::format("{}", fmt::join(items, separator));
}

std::string describe_counts(const std::vector<int64_t>& counts) {
  if (counts.size() == 1) return fmt::format("{} each", counts[0]);
  std::vector<std::string> items(counts.size());
  std::ranges::transform(counts, items.begin(), [](int64_t n) { return std::to_string(n); });
  return "[" + abridged(items, ", ") + "]";
}

}  // namespace

bool Arguments::operator<(const Arguments& other) const {
  const auto fields = [](const Arguments& a) {
    return std::tie(a.op, a.shapes, a.dtype, a.reduce_op, a.root, a.sent, a.received, a.members);
  };
  return fields(*this) < fields(other);
}

bool same_shape(const Shape& a, const Shape& b) {
  if (a == b || (std::ranges::count(a, 0) > 0 && std::ranges::count(b, 0) > 0)) return true;
  const auto squeezed = [](Shape shape) {
    std::erase(shape, 1);
    return shape;
  };
  return a.size() != b.size() && squeezed(a) == squeezed(b);
}

std::string describe_ranks(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (last == first + 1) last = first;
    runs.push_back(last == first ? std::to_string(ranks[first])
                                 : fmt::format("{}-{}", ranks[first], ranks[last]));
  }
  return (ranks.size() == 1 ? "rank " : "ranks ") + abridged(runs, ", ");
}

std::string describe(const GroupInfo& group) {
  return fmt::format("{} ({})", printable(group.name), describe_ranks(group.members));
}

std::string describe(const std::vector<Shape>& shapes) {
  std::vector<std::string> items(shapes.size());
  std::ranges::transform(shapes, items.begin(),
                         [](const Shape& shape) { return fmt::format("{}", shape); });
  return abridged(items, " ");
}

std::string describe(const Arguments& arguments, Direction direction, int peer, int tag) {
  const auto& [op, dtype, shapes, reduce_op, root, sent, received, members] = arguments;
  const std::string_view gap = dtype.empty() || shapes.empty() ? "" : " ";
  std::vector<std::string> parts = {fmt::format("{}{}{}", dtype, gap, describe(shapes)), reduce_op};
  if (root) parts.push_back(fmt::format("root {}", *root));
  if (!sent.empty()) parts.push_back("sends " + describe_counts(sent));
  if (!received.empty()) parts.push_back("expects " + describe_counts(received));
  if (!members.empty()) parts.push_back(describe_ranks(members));
  if (direction != Direction::Collective) {
    parts.push_back((direction == Direction::Send ? "to " : "from ") +
                    (peer == kAnyRank ? "any rank" : describe_ranks({peer})));
    if (tag != 0) parts.push_back(fmt::format("tag {}", tag));
  }
  std::erase(parts, "");
  return printable(fmt::format("{}({})", op, fmt::join(parts, ", ")));
}

}  // namespace rankwise::collective_log
