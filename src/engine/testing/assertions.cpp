#include <fmt/format.h>
#include <fnmatch.h>
#include <torch/nn/module.h>

#include <algorithm>

#include "checker/assertions/nested.h"
#include "engine/testing/values_of.h"
#include "rankwise/testing.h"

namespace rankwise::test {
namespace {

bool is_sequence(const c10::IValue& value) { return value.isList() || value.isTuple(); }

c10::ArrayRef<c10::IValue> items_of(const c10::IValue& sequence) {
  return sequence.isList() ? sequence.toListRef() : sequence.toTupleRef().elements().asArrayRef();
}

std::string text_of(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor().defined() ? "a tensor" : "an undefined tensor";
  if (is_sequence(value)) return "a list";
  return value.isGenericDict() ? "a dict" : c10::str(value);
}

std::optional<std::string> compare_tensors(const at::Tensor& actual, const at::Tensor& expected,
                                           const Options& options) {
  const Values a = values_of(actual);
  const Values b = values_of(expected);
  const auto tolerance = tolerance_for(a, b, options.rtol, options.atol, options.equal_nan);
  if (options.check_dtype && a.dtype != b.dtype)
    return fmt::format("dtype {} instead of {}", a.dtype, b.dtype);
  return mismatch(a, b, tolerance);
}

std::optional<std::string> compare_leaves(const c10::IValue& actual, const c10::IValue& expected,
                                          const Options& options) {
  const auto defined = [](const c10::IValue& v) { return v.isTensor() && v.toTensor().defined(); };
  if (defined(actual) && defined(expected))
    return compare_tensors(actual.toTensor(), expected.toTensor(), options);
  if (actual.isDouble() && expected.isDouble()) {
    return compare_tensors(at::scalar_tensor(actual.toDouble(), at::kDouble),
                           at::scalar_tensor(expected.toDouble(), at::kDouble), options);
  }
  const bool has_tensor = actual.isTensor() || expected.isTensor();
  if (has_tensor ? text_of(actual) == text_of(expected) : actual == expected) return std::nullopt;
  return fmt::format("{} instead of {}", text_of(actual), text_of(expected));
}

/// Values, and all within them that is not ignored.
struct NodeTable {
  int add(const c10::IValue& value, const std::string& path) {
    Node node;
    if (is_sequence(value)) {
      node = {.kind = "sequence", .is_sequence = true};
      for (const c10::IValue& item : items_of(value)) {
        const std::string step = fmt::format(".{}", node.children.size());
        node.children.push_back({.step = step, .node = add(item, child_path(path, step))});
      }
    } else if (value.isGenericDict()) {
      node.kind = "dict";
      for (const auto& entry : value.toGenericDict()) {
        const c10::IValue& key = entry.key();
        const std::string name = key.isString() ? key.toStringRef() : c10::str(key);
        const std::string below = child_path(path, "." + name);
        if (is_ignored(name) || is_ignored(below)) continue;
        node.children.push_back({key.tagKind() + name, "." + name, add(entry.value(), below)});
      }
    }
    nodes.push_back(std::move(node));
    values.push_back(value);
    return static_cast<int>(nodes.size()) - 1;
  }

  bool is_ignored(const std::string& name) const {
    return std::ranges::any_of(ignore, [&](const std::string& glob) {
      return fnmatch(glob.c_str(), name.c_str(), 0) == 0;
    });
  }

  std::vector<std::string> ignore;
  std::vector<Node> nodes;
  std::vector<c10::IValue> values;
};

}  // namespace

std::string Result::message() const { return listed(failures); }

Result are_close(const c10::IValue& actual, const c10::IValue& expected, const Options& options) {
  NodeTable table{options.ignore};
  const Pairing roots{"", table.add(actual, ""), table.add(expected, "")};
  Result result;
  for (auto& [path, a, b, difference] : pair_leaves(table.nodes, roots)) {
    if (!difference) difference = compare_leaves(table.values[a], table.values[b], options);
    if (difference)
      result.failures.push_back(path.empty() ? *difference : path + ": " + *difference);
  }
  return result;
}

Result are_equal(const c10::IValue& actual, const c10::IValue& expected, Options options) {
  options.rtol = options.atol = 0;
  return are_close(actual, expected, options);
}

Result differ(const at::Tensor& a, const at::Tensor& b) {
  auto same = are_equal(a, b, {.check_dtype = false});
  if (same) return {{"all elements are equal"}};
  return a.sizes() == b.sizes() ? Result{} : same;
}

c10::IValue state_of(const torch::nn::Module& module) {
  c10::Dict<std::string, at::Tensor> state;
  for (const auto& named : module.named_parameters()) state.insert(named.key(), named.value());
  for (const auto& named : module.named_buffers()) state.insert(named.key(), named.value());
  return state;
}

}  // namespace rankwise::test
