#include "checker/diff/recording/catalogue.h"

#include <algorithm>
#include <cmath>

#include "common/numeric/compare.h"
#include "common/numeric/convert.h"

namespace rankwise::recording {

std::string unnumbered(const std::string& name) {
  const size_t number = name.find('#');
  if (number == std::string::npos) return name;
  const size_t dot = name.find('.', number);
  return dot == std::string::npos ? "" : name.substr(dot + 1);
}

Catalogue::Catalogue(const Run& reference) : run(reference), weights(run.all(Role::Weight, 0)) {
  std::map<std::pair<Shape, std::vector<double>>, std::vector<size_t>> by_start;
  for (size_t index = 0; index < weights.size(); ++index) {
    const Entry& weight = *weights[index];
    by_name.emplace(run.bare(weight.name), index);
    for (const std::string& alias : weight.aliases) by_name.emplace(run.bare(alias), index);
    by_unnumbered.emplace(unnumbered(run.bare(weight.name)), index);
    const TensorView values = run.values(weight);
    std::vector<double> start(std::min<int64_t>(values.numel(), 16));
    to_doubles(values, start, (values.numel() - std::ssize(start)) / 2);
    std::erase_if(start, [](double value) { return std::isnan(value); });
    auto& alike = by_start[{weight.shape, start}];
    const auto twin = std::ranges::find_if(
        alike, [&](size_t other) { return identical(values, run.values(*weights[other])); });
    original.push_back(twin == alike.end() ? index : *twin);
    if (twin == alike.end()) alike.push_back(index);
  }
}

std::optional<size_t> Catalogue::named(const std::string& name) const {
  const auto found = by_name.find(name);
  return found == by_name.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace rankwise::recording
