#include <fmt/format.h>
#include <fnmatch.h>
#include <torch/nn/module.h>

#include <algorithm>

#include "engine/testing/values.h"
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

/// Walks two trees side by side, and collects every difference.
class Walk {
 public:
  explicit Walk(const Options& options) : options_(options) {}

  void compare(const c10::IValue& actual, const c10::IValue& expected, const std::string& path) {
    const auto defined = [](const c10::IValue& v) {
      return v.isTensor() && v.toTensor().defined();
    };
    if (defined(actual) && defined(expected)) {
      tensors(actual.toTensor(), expected.toTensor(), path);
    } else if (actual.isDouble() && expected.isDouble()) {
      tensors(at::scalar_tensor(actual.toDouble(), at::kDouble),
              at::scalar_tensor(expected.toDouble(), at::kDouble), path);
    } else if (is_sequence(actual) && is_sequence(expected)) {
      sequences(items_of(actual), items_of(expected), path);
    } else if (actual.isGenericDict() && expected.isGenericDict()) {
      dicts(actual.toGenericDict(), expected.toGenericDict(), path);
    } else if (actual.isTensor() || expected.isTensor() ? text_of(actual) != text_of(expected)
                                                        : actual != expected) {
      report(path, fmt::format("{} instead of {}", text_of(actual), text_of(expected)));
    }
  }

  Result result;

 private:
  using Dict = c10::impl::GenericDict;

  static std::string below(const std::string& path, const std::string& key) {
    return path.empty() ? key : path + "." + key;
  }

  void report(const std::string& path, const std::string& what) {
    result.failures.push_back(path.empty() ? what : path + ": " + what);
  }

  void tensors(const at::Tensor& actual, const at::Tensor& expected, const std::string& path) {
    const auto a = actual.scalar_type();
    const auto b = expected.scalar_type();
    const auto tolerance = tolerance_for(a, b, options_.rtol, options_.atol, options_.equal_nan);
    if (options_.check_dtype && a != b) {
      report(path, fmt::format("dtype {} instead of {}", c10::getDtypeNames(a).first,
                               c10::getDtypeNames(b).first));
    } else if (const auto difference = mismatch(actual, expected, tolerance)) {
      report(path, *difference);
    }
  }

  void sequences(c10::ArrayRef<c10::IValue> actual, c10::ArrayRef<c10::IValue> expected,
                 const std::string& path) {
    if (actual.size() != expected.size()) {
      report(path, fmt::format("length {} instead of {}", actual.size(), expected.size()));
    }
    for (size_t i = 0; i < std::min(actual.size(), expected.size()); ++i) {
      compare(actual[i], expected[i], below(path, std::to_string(i)));
    }
  }

  /// The path of a dict's entry, unless it is ignored.
  std::optional<std::string> path_of(const c10::IValue& key, const std::string& parent) const {
    const auto name = key.isString() ? key.toStringRef() : c10::str(key);
    auto path = below(parent, name);
    const auto matches = [&](const std::string& glob) {
      return fnmatch(glob.c_str(), name.c_str(), 0) == 0 ||
             fnmatch(glob.c_str(), path.c_str(), 0) == 0;
    };
    if (std::ranges::any_of(options_.ignore, matches)) return std::nullopt;
    return path;
  }

  void dicts(const Dict& actual, const Dict& expected, const std::string& parent) {
    for (const auto& entry : expected) {
      const auto path = path_of(entry.key(), parent);
      if (!path) continue;
      if (actual.contains(entry.key())) {
        compare(actual.at(entry.key()), entry.value(), *path);
      } else {
        report(*path, "missing");
      }
    }
    for (const auto& entry : actual) {
      const auto path = path_of(entry.key(), parent);
      if (path && !expected.contains(entry.key())) report(*path, "not expected");
    }
  }

  const Options& options_;
};

}  // namespace

std::string Result::message() const { return listed(failures); }

Result are_close(const c10::IValue& actual, const c10::IValue& expected, const Options& options) {
  Walk walk(options);
  walk.compare(actual, expected, "");
  return walk.result;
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
