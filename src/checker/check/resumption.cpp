#include "checker/check/resumption.h"

#include <algorithm>
#include <set>

#include "checker/align/locate.h"
#include "checker/check/sketch.h"
#include "checker/judge/allowance.h"
#include "common/numeric/compare.h"
#include "common/numeric/convert.h"

namespace rankwise::check {
namespace {

std::set<std::string> first_sites(const RunLog& run) {
  std::set<std::string> sites;
  for (const Entry* source : run.of_rank(Role::Source, 1, 0))
    sites.insert(source->fields.at("use").get<std::string>());
  return sites;
}

}  // namespace

std::optional<nlohmann::json> loaded_weight(const Guide& guide) {
  for (const WholeTensor& whole : guide.map.tensors) {
    if (whole.role != Role::Weight || whole.rank() != 0 || whole.is_guess ||
        whole.start->fields.contains("span") || guide.map.entries(whole, Role::Gradient, 1).empty())
      continue;
    const auto values = guide.joined(whole, Role::Weight, 0);
    if (!values || is_constant(*values)) continue;
    const auto is_drawn = [](const Location& it) { return it.local->is("is_random"); };
    if (std::ranges::any_of(whole.locations, is_drawn) ||
        compare(*values, guide.probe.values(*whole.start), {.equal_nan = true}).outside == 0)
      break;
    return nlohmann::json{{"name", whole.name()}, {"sketch", to_doubles(sketch_of(*values))}};
  }
  return std::nullopt;
}

Resumption unreached(const Guide& guide) {
  // Another program may just read its first weights from a file.
  const bool is_one_program = first_sites(guide.candidate) == first_sites(guide.probe);
  const auto has_values = [&](const Entry* it) { return norm_of(guide.candidate.values(*it)) > 0; };
  if (!is_one_program && std::ranges::none_of(guide.candidate.all(Role::Sketch, 0), has_values))
    return {.is_unreached = true};
  return {.doubt =
              "the run loads weights that the reference does not reach by training. If it resumes, "
              "give as --reference the command that wrote the checkpoint, with its ranks and "
              "seed. If not, let the reference load them too"};
}

}  // namespace rankwise::check
