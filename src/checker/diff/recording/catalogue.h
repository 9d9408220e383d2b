#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checker/diff/recording/run.h"

namespace rankwise::recording {

/// "0.bias" for "Sequential#2.0.bias", and nothing for "parameter#2".
std::string unnumbered(const std::string& name);

/// The reference's weights, by what a candidate's may have in common with them.
struct Catalogue {
  explicit Catalogue(const Run& reference);

  std::optional<size_t> named(const std::string& name) const;

  const Run& run;
  const Entries& weights;
  std::map<std::string, size_t> by_name;
  std::multimap<std::string, size_t> by_unnumbered;
  /// For each weight, the first with the same values. Cloned layers start out alike.
  std::vector<size_t> original;
};

}  // namespace rankwise::recording
