#include "checker/check/duplicated_data.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "checker/check/contents.h"
#include "checker/check/data_faults.h"
#include "checker/check/data_ranks.h"

namespace rankwise::check {
namespace {

/// The DataLoaders' batches that a rank feeds to its model with all their rows.
Entries whole_batches(const RunLog& run, int step, int rank) {
  const Entry* input = run.find(Role::Input, step, rank, "0");
  Entries sources = run.of_rank(Role::Source, step, rank);
  std::erase_if(sources, [&](const Entry* source) {
    return !source->is("is_loaded") || !source->is("is_input") || input == nullptr ||
           source->tensor().shape.at(0) != input->tensor().shape.at(0);
  });
  return sources;
}

/// Whether two ranks' own gradients, before any reduction, are of one size.
bool have_same_terms(const RunLog& run, int step, int first, int rank) {
  constexpr double kAtomicKernels = 1e-3;
  // Of the greatest. Below it, one may be nothing but rounding, as that of a key's bias.
  constexpr double kNegligible = 1e-5;
  const auto terms = [](const Entry* it) { return it->fields.value("terms", 0.0); };
  const Entries gradients = run.of_rank(Role::Gradient, step, first);
  const double floor =
      gradients.empty() ? 0 : kNegligible * terms(std::ranges::max(gradients, {}, terms));
  return std::ranges::all_of(gradients, [&](const Entry* own) {
    const Entry* other = run.find(Role::Gradient, step, rank, own->name);
    if (other == nullptr) return true;
    const auto [least, most] = std::minmax({terms(own), terms(other)});
    return most <= floor || most - least <= kAtomicKernels * most;
  });
}

bool has_terms(const RunLog& run, int step, int rank) {
  return std::ranges::any_of(run.of_rank(Role::Gradient, step, rank),
                             [](const Entry* it) { return it->fields.contains("terms"); });
}

/// Whether two ranks feed their models the same rows in another order, to the same effect.
bool differ_only_in_order(const RunLog& run, int step, int first, int rank) {
  const Entries own = run.of_rank(Role::Input, step, first);
  const Entries other = run.of_rank(Role::Input, step, rank);
  return digests_of(own) != digests_of(other) && has_terms(run, step, first) &&
         has_terms(run, step, rank) && have_same_terms(run, step, first, rank) &&
         examples_by_form(run, own) == examples_by_form(run, other);
}

/// Whether `rank` does the work of `first` again. `are_peers` if they have the same inputs.
bool repeats(const RunLog& run, int step, int first, int rank, bool are_peers) {
  const auto is_same = [&](Role role, int at, const char* unless) {
    const auto digests = [&](int of) {
      Entries entries = run.of_rank(role, at, of);
      std::erase_if(entries, [&](const Entry* entry) { return entry->is(unless); });
      return digests_of(entries);
    };
    return digests(rank) == digests(first);
  };
  if (run.of_rank(Role::Input, step, rank).empty() || !is_same(Role::Weight, step - 1, "is_fsdp"))
    return false;
  // Ranks that split the work on their rows communicate in forward, or compute other things.
  if (std::ranges::count(run.facts("communicates"), rank, &Entry::rank) > 0 &&
      !(has_terms(run, step, rank) && have_same_terms(run, step, first, rank)))
    return false;
  if (differ_only_in_order(run, step, first, rank)) return true;
  const std::string batches = digests_of(whole_batches(run, step, rank));
  const bool loads_the_same =
      !batches.empty() && batches == digests_of(whole_batches(run, step, first));
  if (!are_peers) return loads_the_same;
  if (!is_same(Role::Input, step, "") || !is_same(Role::Activation, step, "is_after_draw"))
    return false;
  if (!is_same(Role::Source, step, "is_input")) return loads_the_same;
  return !is_same(Role::Draw, step, "") || have_same_terms(run, step, first, rank);
}

/// Whether `rank` computes on a part of each of the reference's rows, as of a sequence.
bool has_narrower_rows(const RunComparison& runs, int step, int rank) {
  const auto is_narrower = [](const Entry* theirs, const Entry* own) {
    if (theirs == nullptr || own == nullptr) return false;
    const Shape& a = theirs->tensor().shape;
    const Shape& b = own->tensor().shape;
    return a.size() == b.size() && element_count(a) * b[0] < element_count(b) * a[0];
  };
  const RunLog& run = runs.candidate();
  const auto input = [&](const RunLog& of, int at) { return of.find(Role::Input, step, at, "0"); };
  return is_narrower(input(run, rank), input(runs.reference(), 0)) ||
         std::ranges::any_of(runs.reference().all(Role::Activation, step), [&](const Entry* own) {
           return is_narrower(run.find(Role::Activation, step, rank, own->fields.at("output")),
                              own);
         });
}

/// Whether each draws its own part of what the reference draws for the same rows, as of samples.
bool deal_out_samples(const RunComparison& runs, int step, int first, int rank) {
  const auto draws = [&](int of) {
    return digests_of(runs.candidate().of_rank(Role::Draw, step, of));
  };
  return draws(first) != draws(rank) &&
         std::ranges::count(runs.reference().facts("draw_not_found"), step, &Entry::step) > 0;
}

/// Stages may start with the same values.
bool hold_the_same_layers(const StateMap& map, int first, int rank) {
  return std::ranges::none_of(map.tensors, [&](const WholeTensor& whole) {
    const auto lies_on = [&](int holder) {
      return std::ranges::any_of(whole.locations,
                                 [&](const Location& it) { return it.local->rank == holder; });
    };
    return whole.is_guess && lies_on(first) != lies_on(rank);
  });
}

/// The share of a rank's passes that have the inputs of an earlier one.
double repeated_share(const RunLog& run, int step, int rank) {
  const Entries inputs = run.of_rank(Role::Input, step, rank);
  std::set<std::pair<std::string, nlohmann::json>> distinct;
  for (const Entry* input : inputs)
    distinct.emplace(input->tensor().digest, input->fields.value("keys", nlohmann::json()));
  return inputs.empty() ? 0 : 1 - static_cast<double>(distinct.size()) / inputs.size();
}

/// How often the ranks load each example in these steps, on average.
double copies_of_each(const RunLog& run, int first_step, int last_step) {
  Entries batches;
  for (int step = first_step; step <= last_step; ++step) {
    for (int rank = 0; rank < run.world(); ++rank)
      std::ranges::copy(whole_batches(run, step, rank), std::back_inserter(batches));
  }
  std::vector<uint64_t> examples;
  for (const auto& of_form : std::views::values(examples_by_form(run, batches)))
    examples.insert(examples.end(), of_form.begin(), of_form.end());
  const std::set<uint64_t> distinct(examples.begin(), examples.end());
  return examples.empty() ? 1 : static_cast<double>(examples.size()) / distinct.size();
}

/// Whether two ranks got the same by other indices, from a dataset that holds copies. One that
/// ignores the index gives them the same in every step, and the reference nothing twice.
bool have_met_copies(const Guide& guide, int step, int first, int rank) {
  const RunLog& run = guide.candidate;
  if (indices_of(whole_batches(run, step, first)) == indices_of(whole_batches(run, step, rank)))
    return false;
  const auto load_apart = [&](int at) {
    return digests_of(whole_batches(run, at, first)) != digests_of(whole_batches(run, at, rank));
  };
  return copies_of_each(guide.probe, run.first_step(), run.last_step()) > 1 ||
         std::ranges::any_of(std::views::iota(run.first_step(), run.last_step() + 1), load_apart);
}

/// Whether the reference's own sampler repeats each example, as for several views or answers.
bool is_meant_to_repeat(RunComparison& runs, int step) {
  const double own = copies_of_each(runs.guide.probe, step, step);
  const double theirs = copies_of_each(runs.candidate(), step, step);
  if (own >= 2 && theirs > own && !runs.accepts("duplicated_data")) {
    runs.checker.inconclusive(fmt::format(
        "the ranks load each example {:.3g} times in step {}, and the reference {:.3g} times. If "
        "that is meant, --accept duplicated_data; if not, give each rank its own rows",
        theirs, step, own));
  }
  return own >= 2;
}

}  // namespace

void doubt_repeated_passes(RunComparison& runs) {
  if (runs.guide.data.replacements.empty() || runs.guide.data.has_same_repeats) return;
  const RunLog& run = runs.candidate();
  const auto steps = std::views::iota(run.first_step(), runs.reference().last_step() + 1);
  for (int rank = 0; rank < run.world() && !steps.empty(); ++rank) {
    const auto repeats_more = [&](int step) {
      return repeated_share(run, step, rank) > repeated_share(runs.guide.probe, step, 0);
    };
    if (!std::ranges::all_of(steps, repeats_more)) continue;
    return runs.checker.inconclusive(fmt::format(
        "in every step, rank {} runs the same input in several passes, and the reference does "
        "not. If they should be its microbatches, give each its own rows",
        rank));
  }
}

std::optional<Judgement> find_duplicated_data(RunComparison& runs, int step) {
  // Ranks may deal out the samples that the reference takes of one batch.
  if (runs.guide.data.has_same_repeats) return std::nullopt;
  const std::vector<DataRank> shares = data_ranks(runs.candidate(), step);
  for (const DataRank& share : shares) {
    const int first = share.ranks[0];
    for (int rank = first + 1; rank < runs.candidate().world(); ++rank) {
      const bool are_peers = std::ranges::count(share.ranks, rank) > 0;
      // Ranks may deal out the views that the reference makes of one batch.
      if (!are_peers && runs.guide.data.has_same_inputs) continue;
      if (!repeats(runs.candidate(), step, first, rank, are_peers) ||
          !hold_the_same_layers(runs.guide.map, first, rank))
        continue;
      // Other draws hide whether they compute the same, and are no proof that they do.
      if (!have_same_terms(runs.candidate(), step, first, rank) &&
          has_narrower_rows(runs, step, rank))
        continue;
      if (deal_out_samples(runs, step, first, rank) ||
          have_met_copies(runs.guide, step, first, rank))
        continue;
      if (is_meant_to_repeat(runs, step)) return std::nullopt;
      return fault_in_batch(
          share.slots.empty() ? nullptr : share.slots[0][0], step, "duplicated_data",
          fmt::format("is the same on ranks {} and {}, which do the same work and so "
                      "repeat each other. Give each its own rows, as DistributedSampler does",
                      first, rank),
          {first, rank});
    }
  }
  return std::nullopt;
}

}  // namespace rankwise::check
