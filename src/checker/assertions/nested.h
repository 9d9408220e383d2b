#pragma once

#include <optional>
#include <string>
#include <vector>

// Comparing nested values of any language: each describes its containers, and judges the leaves.
namespace rankwise::test {

/// A value in a table of values, which may be shared and may contain themselves.
struct Node {
  struct Child {
    /// Pairs it with a child of the other side. In a sequence, its position does.
    std::string key;
    /// Appended to its parent's path: ".bias", "[0]".
    std::string step;
    int node = 0;
  };

  /// Containers of one kind are compared child by child. Empty for a leaf.
  std::string kind;
  bool is_sequence = false;
  std::vector<Child> children;
};

/// Two values to compare as leaves, or a place where the structures differ.
struct Pairing {
  std::string path;
  int actual = 0;
  int expected = 0;
  /// "missing", "length 2 instead of 3"
  std::optional<std::string> difference;
};

/// "layers.0.bias", from "layers.0" and ".bias"
std::string child_path(const std::string& parent, const std::string& step);

/// Walks two of `nodes` side by side, in the order of `root.expected`.
std::vector<Pairing> pair_leaves(const std::vector<Node>& nodes, const Pairing& root);

}  // namespace rankwise::test
