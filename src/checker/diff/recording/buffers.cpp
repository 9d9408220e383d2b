#include "checker/diff/recording/buffers.h"

#include <algorithm>
#include <set>

#include "checker/judge/buffer_forms.h"
#include "checker/judge/tiling.h"
#include "common/sharding/shares.h"

namespace rankwise::recording {
namespace {

/// Honest ratios of an averaged weight's error to its noise are those of the weight, up to 64.
constexpr double kNoiseMultiple = 256;

/// The latest values of `initial`, up to `step`.
const Entry* at_step(const Run& run, const Entry* initial, int step) {
  for (; step > 0; --step) {
    if (const Entry* entry = run.find(Role::Buffer, step, initial->rank, initial->name))
      return entry;
  }
  return initial;
}

/// A stage that numbers its layers anew has other layers' buffers under the reference's names.
std::set<int> ranks_with_other_names(const Pairing& pairing) {
  std::set<int> ranks;
  for (const Weight& weight : pairing.weights) {
    for (const Holding& holding : weight.holdings) {
      if (weight.reference->aliases.empty() &&
          pairing.candidate.bare(holding.initial->name) != pairing.reference.bare(weight.name()))
        ranks.insert(holding.initial->rank);
    }
  }
  return ranks;
}

ShardedTensor joined(const Run& run, const Entries& initials, const Shape& shape, int step) {
  ShardedTensor tensor{shape};
  for (const Entry* initial : initials) {
    const Entry& entry = *at_step(run, initial, step);
    const Shard shard = entry.shard.value_or(whole_shard(entry.shape));
    tensor.dtype = entry.dtype;
    if (shard.whole == shape) tensor.add(entry.rank, shard, run.values(entry));
  }
  return tensor;
}

std::optional<Judgement> judge_buffer(const Pairing& pairing, const Entry& initial, Entries theirs,
                                      int step) {
  const Run& candidate = pairing.candidate;
  const auto unchecked = [&](const char* why) {
    pairing.checker.unchecked(pairing.reference.bare(initial.name), why);
    return std::nullopt;
  };
  const Subject subject{step, initial.is_weight ? Kind::Update : Kind::Buffer, initial.name};
  const ShardedTensor start = joined(candidate, theirs, initial.shape, 0);
  if (start.pieces.empty() || Tiling(start).gap() != nullptr)
    return unchecked("it was not found in the candidate");
  if (!judge(subject, start, pairing.reference.values(initial), {}).passed())
    return unchecked("the runs begin with other values of it");

  // One rank may keep a moving average for all.
  const auto is_idle = [&](const Entry* entry) { return at_step(candidate, entry, step) == entry; };
  const bool has_moved = !std::ranges::all_of(theirs, is_idle);
  if (has_moved && initial.is_weight && !theirs[0]->shard) std::erase_if(theirs, is_idle);
  const Entry& own = *at_step(pairing.reference, &initial, step);
  if (own.step != step && !has_moved) return std::nullopt;
  if (own.shape != initial.shape) return unchecked("its shape changes");

  const TensorView expected = pairing.reference.values(own);
  const TensorView before = Tiling(joined(candidate, theirs, own.shape, step - 1)).read_all();
  const double change = compare(before, expected, {.equal_nan = true}).distance();
  const double noise = pairing.allowances.noise(own).distance;
  const double rounding = replay_allowance(expected, &before, own.dtype);
  const double allowed =
      std::max(std::min(kNoiseMultiple * noise, change / 3), 8 * noise) + rounding;
  Judgement judgement = judge(
      subject, joined(candidate, theirs, own.shape, step), expected,
      {.allowed = allowed, .identical_replicas = false, .before = before, .must_move = !has_moved});
  if (judgement.passed()) return judgement;
  const Cause cause = judgement.finding->cause;
  const auto passes = [&](const Run& run) { return run.all(Role::Loss, step, 0, "loss").size(); };
  if (!has_moved) return judgement;
  if (!initial.is_weight) {
    if (cause != Cause::ReplicasDiffer && passes(candidate) != passes(pairing.reference))
      return unchecked("it differs, but the runs fed it other passes");
    BufferHistory history;
    for (int at = 0; at <= step; ++at)
      history.states.push_back(joined(candidate, theirs, own.shape, at));
    for (const Entry* input : pairing.reference.all(Role::Input, step))
      history.rows += input->shape.empty() ? 0 : input->shape[0];
    const Subject bare{step, subject.kind, pairing.reference.bare(initial.name)};
    if (auto restated = judge_restated(pairing.checker, bare, history, expected, allowed))
      return restated;
  }
  if (cause == Cause::Unknown &&
      (pairing.twin == nullptr ||
       judgement.finding->error * norm_of(expected) < kNoiseMultiple * noise))
    return unchecked("it differs, but so may free runs that have drifted apart");
  return judgement;
}

}  // namespace

Judgements judge_buffers(const Pairing& pairing, int step) {
  const std::set<int> renamed = ranks_with_other_names(pairing);
  std::map<std::string, Entries> by_name;
  for (const Entry* entry : pairing.candidate.all(Role::Buffer, 0)) {
    if (entry->is_weight || !renamed.contains(entry->rank))
      by_name[pairing.candidate.bare(entry->name)].push_back(entry);
  }
  Judgements judgements;
  for (const Entry* initial : pairing.reference.all(Role::Buffer, 0)) {
    Entries theirs = std::exchange(by_name[pairing.reference.bare(initial->name)], {});
    if (element_count(initial->shape) == 0 ||
        ignores(pairing.rules, pairing.reference, initial->name))
      continue;
    if (auto judgement = judge_buffer(pairing, *initial, std::move(theirs), step))
      judgements.push_back(std::move(*judgement));
  }
  for (const auto& [name, entries] : by_name) {
    if (!entries.empty()) pairing.checker.unchecked(name, "it was not found in the reference");
  }
  return judgements;
}

}  // namespace rankwise::recording
