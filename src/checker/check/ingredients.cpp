#include "checker/check/ingredients.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "checker/check/data_ranks.h"
#include "checker/check/first_values.h"
#include "common/numeric/compare.h"

namespace rankwise::check {
namespace {

using nlohmann::json;

json ingredients_of(const Entry* source) {
  return source->fields.value("ingredients", json::array());
}

/// Whether `uses` all have this one.
bool is_in_all(const json& ingredient, const Entries& uses) {
  return std::ranges::all_of(uses, [&](const Entry* use) {
    return std::ranges::count(ingredients_of(use), ingredient) > 0;
  });
}

Entries with_use_of(const Entry& place, Entries sources) {
  std::erase_if(sources,
                [&](const Entry* it) { return it->fields.at("use") != place.fields.at("use"); });
  return sources;
}

/// The relative distance of two ingredients, or 0 if other draws or rounding explain it.
double distance_between(const RunComparison& runs, const json& theirs, const json& own) {
  if (theirs == own || theirs.at("shape") != own.at("shape") ||
      theirs.at("draws") != own.at("draws"))
    return 0;
  const auto a = theirs.at("head").get<StoredTensor>();
  const auto b = own.at("head").get<StoredTensor>();
  const TensorView expected = runs.guide.probe.values(b);
  const Comparison between = compare(runs.candidate().values(a), expected, {.equal_nan = true});
  const double share = std::max(kIllConditioned, 2 * unit_roundoff(a.dtype));
  const double allowed =
      share * between.reference_norm() + kAllRounding * std::sqrt(expected.numel());
  return between.distance() <= allowed ? 0 : between.relative_error();
}

}  // namespace

void doubt_ingredients(RunComparison& runs, int step) {
  const RunLog& probe = runs.guide.probe;
  if (runs.accepts("local_constants") || probe.first_step() == probe.last_step()) return;
  for (const Entry* place : probe.all(Role::Source, step)) {
    const json own = ingredients_of(place);
    if (own.empty() || !runs.guide.data.replacements.contains({place->rank, place->name})) continue;
    const Entries sources = with_use_of(*place, runs.candidate().all(Role::Source, step));
    if (sources.empty()) continue;
    const json theirs = ingredients_of(sources[0]);
    for (size_t i = 0; i < own.size() && own.size() == theirs.size(); ++i) {
      const bool is_fixed = is_in_all(own[i], history_of(probe, *place)) &&
                            is_in_all(theirs[i], history_of(runs.candidate(), *sources[0]));
      if (!is_fixed || !is_in_all(theirs[i], sources)) continue;
      const double error = distance_between(runs, theirs[i], own[i]);
      if (error == 0) continue;
      return runs.checker.inconclusive(fmt::format(
          "the data at {} is made with a fixed tensor, such as a mean or a table of weights, that "
          "is off the reference's by {:.2g}. Look at how the ranks reduce it or, if they read "
          "other data than the reference, --accept local_constants",
          place->fields.at("where").get<std::string>(), error));
    }
  }
}

}  // namespace rankwise::check
