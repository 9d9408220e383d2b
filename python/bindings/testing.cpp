#include "abi.h"
#include "checker/assertions/nested.h"

namespace rankwise::abi {

using nlohmann::json;

/// Unless it `is_given`, the dtypes decide.
struct Tolerance {
  double rtol;
  double atol;
  bool is_given;
  bool equal_nan;
};

extern "C" {

/// No text if they agree.
Reply rankwise_mismatch(const Tensor* actual, const Tensor* expected, const Tolerance* tolerance) {
  return guarded([&] {
    const auto a = actual->values();
    const auto b = expected->values();
    const auto given = [&](double value) {
      return tolerance->is_given ? std::optional(value) : std::nullopt;
    };
    const auto difference = mismatch(
        a, b,
        tolerance_for(a, b, given(tolerance->rtol), given(tolerance->atol), tolerance->equal_nan));
    return difference ? text_reply(*difference) : Reply{};
  });
}

/// `table` lists [kind, is_sequence, [[key, step, node], ...]], or null for a leaf. The reply lists
/// [path, actual, expected, difference or null].
Reply rankwise_pair_leaves(const char* table, const char* path, int actual, int expected) {
  return guarded([&] {
    std::vector<test::Node> nodes;
    for (const json& row : json::parse(table)) {
      test::Node& node = nodes.emplace_back();
      if (row.is_null()) continue;
      node = {row.at(0), row.at(1)};
      for (const json& child : row.at(2))
        node.children.push_back({child.at(0), child.at(1), child.at(2)});
    }
    json pairs = json::array();
    for (const auto& pair : pair_leaves(nodes, {path, actual, expected})) {
      pairs.push_back({pair.path, pair.actual, pair.expected,
                       pair.difference ? json(*pair.difference) : json()});
    }
    return json_reply(pairs);
  });
}

Reply rankwise_fingerprint(const Tensor* tensor) {
  return guarded([&] { return text_reply(fingerprint(tensor->values())); });
}

Reply rankwise_odd_ones_out(const char* fingerprints, const char* ranks) {
  return guarded([&] {
    return json_reply(test::odd_ones_out(json::parse(fingerprints), json::parse(ranks)));
  });
}

Reply rankwise_listed(const char* failures) {
  return guarded([&] { return text_reply(test::listed(json::parse(failures))); });
}
}
}  // namespace rankwise::abi
