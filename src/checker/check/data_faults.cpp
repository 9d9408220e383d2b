#include "checker/check/data_faults.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "checker/check/data_ranks.h"
#include "checker/check/doubts.h"

namespace rankwise::check {
namespace {

Judgement fault_in(const Entry* source, int step, const char* mistake, std::string detail,
                   std::vector<int> ranks) {
  Judgement judgement =
      failure({step, Kind::Input, "batch"}, Cause::Unknown, std::move(detail), std::move(ranks));
  judgement.finding->mistake = mistake;
  if (source != nullptr) judgement.finding->where = source->fields.at("where");
  return judgement;
}

/// The DataLoaders' batches that a rank feeds to its model with all their rows.
std::string whole_batches(const RunLog& run, int step, int rank) {
  const Entry* input = run.find(Role::Input, step, rank, "0");
  Entries sources = run.of_rank(Role::Source, step, rank);
  std::erase_if(sources, [&](const Entry* source) {
    return !source->is("is_loaded") || !source->is("is_input") || input == nullptr ||
           source->tensor().shape.at(0) != input->tensor().shape.at(0);
  });
  return digests_of(sources);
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
  const auto has_terms = [](const Entry* it) { return it->fields.contains("terms"); };
  if (std::ranges::count(run.facts("communicates"), rank, &Entry::rank) > 0 &&
      !(std::ranges::any_of(run.of_rank(Role::Gradient, step, rank), has_terms) &&
        have_same_terms(run, step, first, rank)))
    return false;
  const std::string batches = whole_batches(run, step, rank);
  const bool loads_the_same = !batches.empty() && batches == whole_batches(run, step, first);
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

/// The digest of each operand of `source` that its rank has used again and again, or else "".
std::vector<std::string> constants_in(const RunLog& run, const Entry& source, const char* field) {
  const auto operands = [&](const Entry& it) {
    return it.fields.value(field, std::vector<std::string>());
  };
  std::vector<std::string> digests = operands(source);
  int uses = 0;
  for (const Entry* other : history_of(run, source)) {
    uses += static_cast<int>(other->step != source.step);
    for (std::string& digest : digests) {
      if (std::ranges::count(operands(*other), digest) == 0) digest.clear();
    }
  }
  return uses > 0 ? digests : std::vector<std::string>();
}

/// A source with one of those that another rank's lacks, and that other rank.
std::optional<std::pair<const Entry*, int>> find_other_constant(const RunLog& run, int step,
                                                                const char* field) {
  std::map<std::pair<std::string, size_t>, std::pair<int, std::string>> first_seen;
  for (const DataRank& share : data_ranks(run, step)) {
    for (const Slot& slot : share.slots) {
      const Entry& source = *slot[0];
      const std::vector<std::string> digests = constants_in(run, source, field);
      for (size_t i = 0; i < digests.size(); ++i) {
        if (digests[i].empty()) continue;
        const auto& [rank, digest] =
            first_seen.try_emplace({source.fields.at("use"), i}, source.rank, digests[i])
                .first->second;
        if (digest != digests[i]) return std::pair(&source, rank);
      }
    }
  }
  return std::nullopt;
}

using BySite = std::map<std::string, std::string>;

/// Those that serve other rows or another step too, and so are no example's own.
BySite shared_statistics(const RunLog& run, const Entry& source) {
  const auto statistics = [](const Entry& it) { return it.fields.value("statistics", BySite()); };
  BySite own = statistics(source);
  if (own.empty() || source.tensor().shape.at(0) > 1 || run.first_step() == run.last_step())
    return own;
  BySite lasting;
  for (int step = run.first_step(); step <= run.last_step(); ++step) {
    if (step == source.step) continue;
    for (const Entry* other : run.of_rank(Role::Source, step, source.rank))
      std::ranges::set_intersection(own, statistics(*other), std::inserter(lasting, lasting.end()));
  }
  return lasting;
}

/// Integers that a model is fed as such only choose its examples, unless a DataLoader does that.
BySite distributions_in(const RunLog& run, const Entry& source) {
  BySite found = source.fields.value("distributions", BySite());
  // A permutation is as long as what it shuffles, which may be a shard.
  std::erase_if(found, [](const auto& it) { return it.second.starts_with("randperm"); });
  const Entry* input = run.find(Role::Input, source.step, source.rank, "0");
  const auto is_loaded = [](const Entry* it) { return it->is("is_loaded") && it->is("is_input"); };
  if (source.is("is_input") && (input == nullptr || !is_floating(input->tensor().dtype)) &&
      std::ranges::none_of(run.of_rank(Role::Source, source.step, source.rank), is_loaded))
    std::erase_if(found, [](const auto& it) { return it.second.starts_with("random("); });
  return found;
}

/// The sites at which `run` draws a step's data, each with what it draws from there.
std::set<std::pair<std::string, std::string>> distributions_in(const RunLog& run, int step) {
  std::set<std::pair<std::string, std::string>> found;
  for (const Entry* source : run.all(Role::Source, step)) {
    for (const auto& [site, text] : distributions_in(run, *source)) found.emplace(site, text);
  }
  return found;
}

/// What the reference draws from at `site`, once it has the run's rows.
std::set<std::string> distributions_when_following(const RunLog& reference, int step,
                                                   const std::string& site) {
  std::set<std::string> texts;
  for (const Entry* fact : reference.facts("drawn")) {
    // What is drawn before a step's first pass is logged with the step before.
    if ((fact->step == step || fact->step == step - 1) && fact->fields.at("site") == site)
      texts.insert(fact->fields.at("distribution").get<std::string>());
  }
  return texts;
}

/// The share of a rank's passes that have the inputs of an earlier one.
double repeated_share(const RunLog& run, int step, int rank) {
  const Entries inputs = run.of_rank(Role::Input, step, rank);
  std::set<std::pair<std::string, nlohmann::json>> distinct;
  for (const Entry* input : inputs)
    distinct.emplace(input->tensor().digest, input->fields.value("keys", nlohmann::json()));
  return inputs.empty() ? 0 : 1 - static_cast<double>(distinct.size()) / inputs.size();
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

std::optional<Judgement> find_duplicated_data(const RunComparison& runs, int step) {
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
      return fault_in(
          share.slots.empty() ? nullptr : share.slots[0][0], step, "duplicated_data",
          fmt::format("is the same on ranks {} and {}, which do the same work and so "
                      "repeat each other. Give each its own rows, as DistributedSampler does",
                      first, rank),
          {first, rank});
    }
  }
  return std::nullopt;
}

std::optional<Judgement> find_other_data(const RunComparison& runs, int step) {
  if (!runs.guide.data.steps_with_other_data.contains(step) || has_uneven_steps(runs))
    return std::nullopt;
  const bool is_resumed = runs.reference().header().at("skipped_steps") > 0;
  return failure({step, Kind::Input, "batch"}, Cause::Unknown,
                 is_resumed ? "is not the one that the unbroken run has at this step"
                            : "is not the reference's, although the first step's was");
}

std::optional<Judgement> find_local_constants(RunComparison& runs, int step) {
  auto found = find_other_constant(runs.candidate(), step, "operands");
  const bool is_table = !found;
  if (is_table) found = find_other_constant(runs.candidate(), step, "tables");
  if (!found) return std::nullopt;
  const auto [source, rank] = *found;
  if (is_table && source->is("may_be_by_example") && !runs.accepts("local_constants")) {
    runs.checker.inconclusive(fmt::format(
        "the table that is indexed at {} differs between ranks {} and {}. If it has a row for each "
        "of the rank's own examples, --accept local_constants; if not, compute it from all the "
        "data",
        source->fields.at("where").get<std::string>(), rank, source->rank));
    return std::nullopt;
  }
  if (!is_table && source->is("is_drawn") && source->is("is_input") &&
      source->fields.value("statistics", BySite()).empty() && !runs.accepts("local_constants")) {
    runs.checker.inconclusive(fmt::format(
        "what is drawn at {} is scaled or shifted by a tensor that differs between ranks {} and "
        "{}. If each has a domain of its own, --accept local_constants; if not, broadcast it",
        source->fields.at("where").get<std::string>(), rank, source->rank));
    return std::nullopt;
  }
  return fault_in(source, step, "local_constants",
                  fmt::format("is computed from a tensor that never changes, but differs "
                              "between ranks {} and {}. Compute that from all the data, or "
                              "broadcast it",
                              rank, source->rank),
                  {rank, source->rank});
}

void doubt_local_statistics(RunComparison& runs, int step) {
  if (runs.guide.data.replacements.empty() || runs.accepts("local_constants")) return;
  std::map<std::pair<std::string, std::string>, std::pair<int, std::string>> first_seen;
  for (const DataRank& share : data_ranks(runs.candidate(), step)) {
    for (const Slot& slot : share.slots) {
      const Entry& source = *slot[0];
      for (const auto& [site, digest] : shared_statistics(runs.candidate(), source)) {
        const auto& [rank, first] =
            first_seen.try_emplace({source.fields.at("use"), site}, source.rank, digest)
                .first->second;
        if (first == digest) continue;
        return runs.checker.inconclusive(fmt::format(
            "the data is prepared with a statistic {} that differs between ranks {} and {}, as "
            "the mean of each rank's shard or batch does. Compute it from all the data or, if each "
            "rank is meant to have its own, --accept local_constants",
            site, rank, source.rank));
      }
    }
  }
}

void doubt_drawn_data(RunComparison& runs, int step) {
  if (runs.guide.data.replacements.empty()) return;
  const auto own = distributions_in(runs.guide.probe, step);
  const auto theirs = distributions_in(runs.candidate(), step);
  const auto lacks = [](const auto& all, const std::string& text) {
    return std::ranges::count(all | std::views::values, text) == 0;
  };
  for (const Entry* source : runs.candidate().all(Role::Source, step)) {
    for (const auto& drawn : distributions_in(runs.candidate(), *source)) {
      const std::string& text = drawn.second;
      const auto followed = distributions_when_following(runs.reference(), step, drawn.first);
      if (followed == std::set{text}) continue;
      // A bound that fits the reference's own smaller batch may leave out other ranks' rows.
      if (!followed.empty() && !followed.contains(text) && text.starts_with("random(")) {
        return runs.checker.inconclusive(fmt::format(
            "the numbers for the data at {} are drawn from {} on rank {}, and from {} in the "
            "reference, on the same rows. Take the bounds from the whole, and not a rank's part",
            source->fields.at("where").get<std::string>(), text, source->rank, *followed.begin()));
      }
      // Another program draws at other sites.
      const auto counterpart = std::ranges::find_if(own, [&](const auto& it) {
        return it.first == drawn.first ||
               (it.second.starts_with(text.substr(0, text.find('(') + 1)) &&
                lacks(theirs, it.second));
      });
      if (counterpart == own.end() || !lacks(own, text)) continue;
      return runs.checker.inconclusive(fmt::format(
          "the data at {} is drawn from {} on rank {}, and from {} in the reference. Give all "
          "the same arguments, or the reference the same global batch",
          source->fields.at("where").get<std::string>(), text, source->rank, counterpart->second));
    }
  }
}

}  // namespace rankwise::check
