#include "checker/check/data_faults.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "checker/check/data_ranks.h"
#include "checker/check/doubts.h"

namespace rankwise::check {
namespace {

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
    if (std::ranges::count(steps_with_draws_of(step), fact->step) > 0 &&
        fact->fields.at("site") == site)
      texts.insert(fact->fields.at("distribution").get<std::string>());
  }
  return texts;
}

}  // namespace

Judgement fault_in_batch(const Entry* source, int step, const char* mistake, std::string detail,
                         std::vector<int> ranks) {
  Judgement judgement =
      failure({step, Kind::Input, "batch"}, Cause::Unknown, std::move(detail), std::move(ranks));
  judgement.finding->mistake = mistake;
  if (source != nullptr) judgement.finding->where = source->fields.at("where");
  return judgement;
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
  return fault_in_batch(source, step, "local_constants",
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
