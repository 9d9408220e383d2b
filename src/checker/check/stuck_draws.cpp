#include "checker/check/stuck_draws.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "checker/align/locate.h"
#include "checker/check/draws.h"

namespace rankwise::check {
namespace {

/// Those of the first step that are large enough to tell.
Entries draws_in(const RunLog& run, Role role) {
  Entries draws = run.all(role, run.first_step());
  std::erase_if(
      draws, [](const Entry* it) { return element_count(it->tensor().shape) < kTooManyForChance; });
  return draws;
}

bool is_stuck(const RunLog& run, Role role, const Entry& first) {
  const auto is_same_in = [&](int step) {
    const Entry* later = run.find(role, step, first.rank, first.name);
    return later != nullptr && later->tensor().digest == first.tensor().digest;
  };
  return std::ranges::all_of(std::views::iota(first.step, run.last_step() + 1), is_same_in);
}

}  // namespace

void doubt_stuck_draws(RunComparison& runs) {
  const RunLog& run = runs.candidate();
  const RunLog& probe = runs.guide.probe;
  if (run.last_step() == run.first_step()) return;
  for (const Role role : {Role::Draw, Role::UpdateDraw}) {
    const Entries own = draws_in(probe, role);
    if (own.empty() ||
        std::ranges::any_of(own, [&](const Entry* it) { return is_stuck(probe, role, *it); }))
      continue;
    for (const Entry* draw : draws_in(run, role)) {
      if (!is_stuck(run, role, *draw) || is_constant(run.values(*draw))) continue;
      return runs.checker.inconclusive(fmt::format(
          "rank {} draws the same random numbers in every step, and the reference new ones. Seed "
          "it once, and keep the state of a generator that is forked",
          draw->rank));
    }
  }
}

}  // namespace rankwise::check
