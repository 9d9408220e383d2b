#include "checker/assertions/nested.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <string_view>
#include <utility>

namespace rankwise::test {
namespace {

class Walk {
 public:
  explicit Walk(const std::vector<Node>& nodes) : nodes_(nodes) {}

  void visit(const Pairing& pair) {
    const Node& actual = nodes_.at(pair.actual);
    const Node& expected = nodes_.at(pair.expected);
    if (actual.kind.empty() || actual.kind != expected.kind) return found.push_back(pair);
    const auto [ancestor, is_new] = ancestors_.emplace(pair.actual, pair.expected);
    if (!is_new) return;
    if (actual.is_sequence) {
      visit_sequences(actual.children, expected.children, pair.path);
    } else {
      visit_mappings(actual.children, expected.children, pair.path);
    }
    ancestors_.erase(ancestor);
  }

  std::vector<Pairing> found;

 private:
  using Children = std::vector<Node::Child>;

  void visit_sequences(const Children& actual, const Children& expected, const std::string& path) {
    if (actual.size() != expected.size()) {
      found.push_back(
          {.path = path,
           .difference = fmt::format("length {} instead of {}", actual.size(), expected.size())});
    }
    for (size_t i = 0; i < std::min(actual.size(), expected.size()); ++i) {
      visit({child_path(path, expected[i].step), actual[i].node, expected[i].node});
    }
  }

  void visit_mappings(const Children& actual, const Children& expected, const std::string& path) {
    std::map<std::string_view, int> unpaired;
    for (const auto& child : actual) unpaired.emplace(child.key, child.node);
    for (const auto& child : expected) {
      if (const auto partner = unpaired.extract(child.key)) {
        visit({child_path(path, child.step), partner.mapped(), child.node});
      } else {
        found.push_back({.path = child_path(path, child.step), .difference = "missing"});
      }
    }
    for (const auto& child : actual) {
      if (!unpaired.contains(child.key)) continue;
      found.push_back({.path = child_path(path, child.step), .difference = "not expected"});
    }
  }

  const std::vector<Node>& nodes_;
  std::set<std::pair<int, int>> ancestors_;
};

}  // namespace

std::string child_path(const std::string& parent, const std::string& step) {
  return parent.empty() && step.starts_with('.') ? step.substr(1) : parent + step;
}

std::vector<Pairing> pair_leaves(const std::vector<Node>& nodes, const Pairing& root) {
  Walk walk(nodes);
  walk.visit(root);
  return std::move(walk.found);
}

}  // namespace rankwise::test
