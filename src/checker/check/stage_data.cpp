#include "checker/check/stage_data.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>

#include "checker/check/data_ranks.h"

namespace rankwise::check {
namespace {

std::set<int64_t> draws_of(const Entry& source) {
  return source.fields.value("draws", std::set<int64_t>());
}

/// How many draws went into the first of two sources, into the second, and into both.
std::array<size_t, 3> count_draws(const Entry& a, const Entry& b) {
  std::set<int64_t> either = draws_of(a);
  either.merge(draws_of(b));
  const size_t first = draws_of(a).size();
  const size_t second = draws_of(b).size();
  return {first, second, first + second - either.size()};
}

/// Whether two of the run's sources come of draws of their own, where the reference's share one.
bool draw_apart(const std::vector<Slot>& theirs, const std::vector<Slot>& own, size_t a, size_t b) {
  if (theirs.size() != own.size()) return false;
  const auto counts = count_draws(*theirs[a][0], *theirs[b][0]);
  const auto expected = count_draws(*own[a][0], *own[b][0]);
  return counts[0] == expected[0] && counts[1] == expected[1] && counts[2] < expected[2];
}

/// Whether they are batches of other examples, where the reference has one DataLoader for both.
bool load_apart(const Entry& a, const Entry& b, const std::vector<Slot>& own) {
  const auto is_loaded = [](const Slot& slot) { return slot[0]->is("is_loaded"); };
  return a.is("is_loaded") && b.is("is_loaded") && std::ranges::count_if(own, is_loaded) == 1 &&
         a.fields.at("fetch").at("indices") != b.fields.at("fetch").at("indices");
}

}  // namespace

void doubt_stage_data(RunComparison& runs) {
  const RunLog& run = runs.candidate();
  for (int step = run.first_step(); step <= runs.reference().last_step(); ++step) {
    const std::vector<Slot> own = data_ranks(runs.guide.probe, step)[0].slots;
    for (const DataRank& share : data_ranks(run, step)) {
      for (size_t later = 0; later < share.slots.size(); ++later) {
        for (size_t first = 0; first < later; ++first) {
          const Entry& a = *share.slots[first][0];
          const Entry& b = *share.slots[later][0];
          if (a.rank == b.rank || a.is("is_sent") || b.is("is_sent")) continue;
          if (!draw_apart(share.slots, own, first, later) && !load_apart(a, b, own)) continue;
          return runs.checker.inconclusive(fmt::format(
              "in step {}, the stages on ranks {} and {} choose other examples for the data at {}, "
              "so inputs and labels may not belong together. Give a pipeline's stages one sampler, "
              "and for their batches a generator with one seed",
              step, a.rank, b.rank, b.fields.at("where").get<std::string>()));
        }
      }
    }
  }
}

}  // namespace rankwise::check
