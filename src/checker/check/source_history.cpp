#include "checker/check/source_history.h"

#include <algorithm>
#include <map>

#include "checker/check/data_ranks.h"

namespace rankwise::check {

std::set<std::string> constants_of(const RunLog& run) {
  std::map<std::string, std::set<std::string>> digests_by_place;
  for (int step = run.first_step(); step <= run.last_step(); ++step) {
    for (const Entry* source : run.all(Role::Source, step)) {
      // Ranks with one seed draw the same noise for their rows, and a running mean uses it again.
      // It is a constant only if later steps show that its site draws no more.
      const bool may_be_noise = source->is("is_drawn") && source->is("has_rows");
      if (source->is("is_input") || (may_be_noise && run.first_step() == run.last_step())) continue;
      digests_by_place[source->fields.at(may_be_noise ? "site" : "use")].insert(
          digests_of({source}));
    }
  }
  std::set<std::string> constants;
  for (const auto& [place, digests] : digests_by_place) {
    if (digests.size() == 1) constants.insert(*digests.begin());
  }
  return constants;
}

bool never_changes(const RunLog& run, const Entry& source) {
  const auto is_same = [&](const Entry* it) { return digests_of({it}) == digests_of({&source}); };
  return !source.is("is_input") && run.last_step() > run.first_step() &&
         std::ranges::all_of(history_of(run, source), is_same);
}

bool is_derived(const RunLog& run, const Entry& source) {
  return history_of(run, source).front()->is("may_be_derived");
}

bool has_derived(const RunLog& run) {
  return std::ranges::any_of(run.all(Role::Source, run.first_step()),
                             [&](const Entry* source) { return is_derived(run, *source); });
}

bool is_from_a_table(const RunLog& run, const Entry& source) {
  const auto table = [](const Entry* entry) { return entry->fields.value("table", ""); };
  for (int step = run.first_step(); step <= run.last_step() && !table(&source).empty(); ++step) {
    if (step != source.step &&
        std::ranges::count(run.of_rank(Role::Source, step, source.rank), table(&source), table) > 0)
      return true;
  }
  return false;
}

bool is_from_a_changing_table(const RunLog& run, const Entry& source) {
  if (source.is("is_input")) return false;
  const auto& tables = source.fields.at("tables");
  const auto has_others = [&](const Entry* it) { return it->fields.at("tables") != tables; };
  return !tables.empty() && std::ranges::any_of(history_of(run, source), has_others);
}

bool has_rows_by_chance(const RunLog& run, const Entry& theirs, const RunLog& probe,
                        const Entry& own) {
  if (!own.is("is_drawn") || !theirs.is("is_drawn") ||
      own.fields.at("site") == theirs.fields.at("site"))
    return false;
  const auto use = [](const Entry& it) { return it.fields.at("use").get<std::string>(); };
  return (own.is("has_rows") && !theirs.is("has_rows") && use(own).starts_with(use(theirs))) ||
         never_changes(run, theirs) != never_changes(probe, own);
}

}  // namespace rankwise::check
