#include "checker/check/augmentation.h"

#include <algorithm>
#include <functional>
#include <set>

#include "checker/check/contents.h"
#include "checker/check/source_history.h"

namespace rankwise::check {
namespace {

bool fetch_is(const Entry* source, const char* flag) {
  return source->is("is_loaded") &&
         source->fields.value("fetch", nlohmann::json::object()).value(flag, false);
}

bool drew_in_loader(const Entry* source) { return fetch_is(source, "drew"); }

StepSources only(StepSources step, const auto& is_kept) {
  std::erase_if(step.sources, [&](const Entry* source) { return !is_kept(source); });
  return step;
}

StepSources without_new_draws(const StepSources& step) {
  const Entries first = step.run.all(Role::Source, step.run.first_step());
  const auto site = [](const Entry* it) { return it->fields.value("site", ""); };
  return only(step, [&](const Entry* source) {
    return !source->is("is_drawn") || std::ranges::count(first, site(source), site) > 0;
  });
}

/// A mask of Python's or NumPy's may have been like the reference's by chance.
StepSources without_plain_lots(const StepSources& step) {
  return only(step, [&](const Entry* source) {
    return source->is("is_loaded") || !source->is("is_after_plain_draw") ||
           is_from_a_table(step.run, *source) || !has_few_values(step.run, *source);
  });
}

bool have_same_values(const StepSources& a, const StepSources& b) {
  return contents_of(a.run, a.sources) == contents_of(b.run, b.sources);
}

}  // namespace

std::set<int64_t> draws_behind(const Entries& sources) {
  std::set<int64_t> digests;
  for (const Entry* source : sources)
    digests.merge(source->fields.at("draws").get<std::set<int64_t>>());
  return digests;
}

bool have_drawn_alike(const RunLog& candidate, const RunLog& probe) {
  const Entries own = probe.facts("first_draws");
  const Entries theirs = candidate.facts("first_draws");
  const auto is_alike = [&](const Entry* fact) {
    return !fact->fields.at("digest").is_null() &&
           fact->fields["digest"] == own[0]->fields["digest"];
  };
  return !own.empty() && std::ranges::all_of(theirs, is_alike);
}

bool may_have_drawn_in_loader(const Entry* source) {
  return drew_in_loader(source) || fetch_is(source, "in_worker");
}

bool is_drawn_anew(const RunLog& run, const Entry& source) {
  return source.is("is_drawn") && !is_from_a_table(run, source);
}

bool are_drawn_apart(const StepSources& theirs, const StepSources& own) {
  const bool have_own_draws = draws_behind(theirs.sources) != draws_behind(own.sources);
  const auto is_own_draw = [&](const RunLog& run, const Entry* source) {
    return have_own_draws && is_drawn_anew(run, *source);
  };
  const std::set<int64_t> known = draws_behind(own.sources);
  const auto may_match_by_chance = [&](const Entry* source) {
    return is_own_draw(theirs.run, source) &&
           !std::ranges::includes(known, draws_behind({source})) &&
           has_few_values(theirs.run, *source);
  };
  if (std::ranges::any_of(theirs.sources, may_match_by_chance)) return true;

  const auto examples = [&](const StepSources& step) {
    const auto may_be_drawn = [&](const Entry* it) {
      return is_own_draw(step.run, it) || may_have_drawn_in_loader(it);
    };
    return examples_by_form(step.run, only(step, may_be_drawn).sources);
  };
  const auto sizes = [](const auto& it) { return std::pair(it.first, it.second.size()); };
  const auto a = examples(theirs);
  const auto b = examples(own);
  return a != b && std::ranges::equal(a, b, {}, sizes, sizes);
}

Augmentation late_augmentation(const StepSources& theirs, const StepSources& own) {
  const StepSources a = without_new_draws(theirs);
  const StepSources b = without_new_draws(own);
  if (have_same_values(a, b) && !are_drawn_apart(a, b)) return Augmentation::Seen;
  if (have_same_values(without_plain_lots(a), without_plain_lots(b)) && !are_drawn_apart(a, b))
    return Augmentation::Possible;
  const auto is_fixed = std::not_fn(may_have_drawn_in_loader);
  if (!have_same_values(only(a, is_fixed), only(b, is_fixed))) return Augmentation::None;
  const std::multiset<int64_t> indices = indices_of(only(a, may_have_drawn_in_loader).sources);
  if (indices != indices_of(only(b, may_have_drawn_in_loader).sources)) return Augmentation::None;
  return !indices.empty() && std::ranges::any_of(a.sources, drew_in_loader)
             ? Augmentation::Seen
             : Augmentation::Possible;
}

}  // namespace rankwise::check
