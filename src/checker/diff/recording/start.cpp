#include "checker/diff/recording/start.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "checker/diff/recording/replay.h"
#include "checker/judge/tiling.h"
#include "common/weights/names.h"

namespace rankwise::recording {
namespace {

bool are_all_alike(const Run& run, const Entries& entries) {
  return entries.size() > 1 && std::ranges::all_of(entries, [&](const Entry* entry) {
           return identical(run.values(*entry), run.values(*entries.front()));
         });
}

/// Whether `part` would also fit where `gap` begins, as a constant would.
bool could_fill(const Shape& gap, const TensorView& whole, const TensorView& part) {
  return whole.shape.size() == part.shape.size() &&
         Region{gap, part.shape}.lies_within(whole.shape) &&
         compare(part, whole.box(gap, part.shape)).outside == 0;
}

/// Nothing if the weight may be right, in a layout that was not understood.
std::optional<Judgement> judge_weight(const Run& reference, const Run& candidate,
                                      const Weight& weight, bool may_be_elsewhere) {
  const Subject subject{0, Kind::Weight, weight.name()};
  const TensorView whole = reference.values(*weight.reference);
  const Assembly held = assemble(candidate, weight, Role::Weight, 0);
  const Tiling tiling(held.tensor);
  const bool has_gap = tiling.gap() != nullptr;
  const auto is_misplaced = [&](const Entry* entry) {
    return !entry->shard && could_fill(tiling.gap()->origin, whole, candidate.values(*entry));
  };
  if (has_gap && held.entries.size() > 1 && std::ranges::any_of(held.entries, is_misplaced))
    return std::nullopt;
  const Entries& parts = weight.strays.empty() ? held.entries : weight.strays;
  if (has_gap && (held.entries.empty() || weight.strays.empty()) &&
      are_all_alike(candidate, parts) && element_count(parts[0]->shape) < whole.numel()) {
    return failure(subject, Cause::Missing,
                   fmt::format("has the same shard on {}, so the rest of it is on none",
                               list_ranks(ranks_of(parts))),
                   ranks_of(parts));
  }
  if (weight.strays.empty()) {
    if (has_gap && may_be_elsewhere) return std::nullopt;
    // One that the ranks compute together, as a bias from the data's mean, is rounded otherwise.
    const double rounding =
        size_of(whole.dtype) < 4 ? 0 : replay_allowance(whole, nullptr, whole.dtype);
    if (!held.entries.empty()) return judge(subject, held.tensor, whole, {.allowed = rounding});
    if (reference.find(Role::Gradient, 1, 0, weight.name()) == nullptr) return std::nullopt;
    return failure(subject, Cause::Missing, "is in the reference, but on no rank");
  }
  const std::vector<int> ranks = ranks_of(weight.strays);
  if (!held.entries.empty()) {
    return failure(subject, has_gap ? Cause::Unknown : Cause::ReplicasDiffer,
                   fmt::format("has the reference's values on {}, but not on {}",
                               list_ranks(ranks_of(held.entries)), list_ranks(ranks)),
                   ranks);
  }
  // A program could not run with an oblong weight the wrong way round, so it stores it so.
  if (weight.strays[0]->shape != whole.shape) return std::nullopt;
  Judgement as_whole =
      judge(subject, ShardedTensor::of(candidate.values(*weight.strays[0])), whole, {});
  if (!as_whole.finding || as_whole.finding->cause != Cause::Transposed) return std::nullopt;
  as_whole.finding->ranks = ranks;
  return as_whole;
}

/// What is first trained in a later step may be loaded from the steps before, with their rounding.
void add_start(const Run& reference, const Weight& weight, Judgement judgement, Checker& checker) {
  constexpr double kMostDrift = 1e-2;
  const auto is_trained_in = [&](int step) {
    return reference.find(Role::Gradient, step, 0, weight.name()) != nullptr;
  };
  int first = 1;
  while (first <= reference.steps() && !is_trained_in(first)) ++first;
  if (judgement.passed() || first == 1 || first > reference.steps() ||
      judgement.finding->cause != Cause::Unknown || judgement.finding->error > kMostDrift)
    return checker.add(std::move(judgement));
  checker.inconclusive(fmt::format(
      "{} is first trained in step {}, and starts {:.1e} off, as a copy of what the earlier steps "
      "trained would. Record only those steps",
      weight.name(), first, judgement.finding->error));
}

void judge_state(const Run& reference, const Run& candidate, const Weight& weight,
                 Checker& checker) {
  for (const Entry* state : reference.all(Role::State, 0, 0, weight.name())) {
    const Subject subject{0, Kind::State, child_of(weight.name(), state->slot)};
    const TensorView values = reference.values(*state);
    const Assembly held = assemble(candidate, weight, Role::State, 0, state->slot);
    if (!held.entries.empty()) {
      add_start(reference, weight, judge(subject, held.tensor, values, {}), checker);
    } else if (norm_of(values) > 0) {
      checker.missing(subject);
    }
  }
  for (const char* slot : kStateSlots) {
    const Assembly held = assemble(candidate, weight, Role::State, 0, slot);
    if (reference.find(Role::State, 0, 0, weight.name(), slot) || held.is_zero()) continue;
    checker.add(failure({0, Kind::State, child_of(weight.name(), slot)}, Cause::Unknown,
                        "is set, where the reference starts without it", ranks_of(held.entries)));
  }
}

void note_names(const Run& reference, const Run& candidate, const Alignment& alignment,
                Checker& checker) {
  std::set<std::string> wrappers;
  std::vector<std::string> renamed;
  for (const Weight& weight : alignment.weights) {
    for (const Holding& holding : weight.holdings) {
      const Entry& entry = *holding.initial;
      if (entry.name == weight.name()) continue;
      for (const std::string& wrapper : wrappers_in(entry.name)) wrappers.insert(wrapper);
      const std::string name = candidate.bare(entry.name);
      const auto is_name = [&](const std::string& other) { return reference.bare(other) == name; };
      if (is_name(weight.name()) || std::ranges::any_of(weight.reference->aliases, is_name)) {
        continue;
      }
      renamed.push_back(fmt::format("rank {}'s {} is {}", entry.rank, name, weight.name()));
    }
  }
  if (!wrappers.empty()) {
    checker.note(fmt::format("names were matched without {}", fmt::join(wrappers, " and ")));
  }
  if (!renamed.empty()) {
    checker.note(fmt::format(
        "{} matched under other names: {}{}",
        renamed.size() == 1 ? "1 weight was" : fmt::format("{} weights were", renamed.size()),
        renamed.front(), renamed.size() > 1 ? ", and so on" : ""));
  }
}

void list_idle_copies(const Run& candidate, const std::vector<Weight>& weights, Checker& checker) {
  std::map<int, std::vector<std::string>> names;
  for (const Weight& weight : weights) {
    for (const Entry* copy : weight.idle) names[copy->rank].push_back(candidate.bare(copy->name));
  }
  for (const auto& [rank, idle] : names) {
    checker.unchecked(fmt::format("{} on rank {}", some_of(idle), rank),
                      "that rank neither uses nor updates its copy, which goes stale");
  }
}

}  // namespace

Start judge_start(const Run& reference, const Run& candidate, const Alignment& alignment,
                  const NameRules& rules, Checker& checker) {
  std::set<std::string> unknown;
  for (const Entry* entry : alignment.unknown) {
    if (!ignores(rules, candidate, entry->name)) unknown.insert(candidate.bare(entry->name));
  }
  Start start{.has_strangers = !unknown.empty()};
  std::vector<std::string> unplaced;
  for (const Weight& weight : alignment.weights) {
    if (element_count(weight.reference->shape) == 0) continue;
    if (ignores(rules, reference, weight.name())) {
      checker.unchecked(reference.bare(weight.name()), "left out by --ignore");
      continue;
    }
    auto judgement =
        judge_weight(reference, candidate, weight, !unknown.empty() || candidate.filtered());
    if (!judgement) {
      unplaced.push_back(weight.name());
      checker.unchecked(reference.bare(weight.name()), "it could not be placed in the candidate");
      start.has_strangers |= !weight.strays.empty();
      continue;
    }
    add_start(reference, weight, std::move(*judgement), checker);
    start.weights.push_back(weight);
  }
  if (!start.has_strangers) {
    for (const Weight& weight : start.weights) judge_state(reference, candidate, weight, checker);
  }

  if (!unplaced.empty()) {
    checker.inconclusive(fmt::format(
        "not checked, as no rank's initial values could be placed in them: {}. Cut the shards from "
        "the reference's weights, declare them with --place GLOB=DIM, or leave them out with "
        "--ignore",
        some_of(unplaced)));
  }
  if (!unknown.empty()) {
    checker.inconclusive(fmt::format(
        "not checked, as the reference has no such weights: {}. Match them with --rename "
        "REGEX=TEXT, or leave them out with --ignore. Flat or fused ones need rankwise check",
        some_of(std::vector(unknown.begin(), unknown.end()))));
  }
  list_idle_copies(candidate, start.weights, checker);
  note_names(reference, candidate, alignment, checker);
  return start;
}

}  // namespace rankwise::recording
