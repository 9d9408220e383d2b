#include "checker/check/data_ranks.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace rankwise::check {
namespace {

std::vector<Slot> slots_of(const RunLog& run, int step, int rank) {
  std::vector<Slot> slots;
  std::map<std::string, size_t> index_by_use;
  for (const Entry* source : run.of_rank(Role::Source, step, rank)) {
    const auto [slot, is_new] = index_by_use.try_emplace(source->fields.at("use"), slots.size());
    if (is_new) slots.emplace_back();
    slots[slot->second].push_back(source);
  }
  return slots;
}

/// Each rank of the first stage, with the later stages and the data that they add, such as labels.
std::map<int, DataRank> pipelines_of(const RunLog& run, int step) {
  std::map<int, DataRank> pipelines;
  for (int rank = 0; rank < run.world(); ++rank) {
    DataRank& pipeline = pipelines[first_stage_of(run, step, rank)];
    pipeline.ranks.push_back(rank);
    const auto earlier = pipeline.slots;
    for (Slot& slot : slots_of(run, step, rank)) {
      if (std::ranges::count(earlier, digests_of(slot), digests_of) == 0)
        pipeline.slots.push_back(std::move(slot));
    }
  }
  return pipelines;
}

bool share_their_data(const RunLog& run, int step, const DataRank& a, const DataRank& b) {
  if (std::ranges::equal(a.slots, b.slots, {}, digests_of, digests_of)) return true;
  // Peers that split a sequence may each cut their own part from positions or masks.
  const auto rows = [](const DataRank& of) {
    std::string digests;
    for (const Slot& slot : of.slots) digests += slot[0]->is("is_input") ? digests_of(slot) : "";
    return digests;
  };
  const auto inputs = [&](const DataRank& of) {
    return digests_of(run.of_rank(Role::Input, step, of.ranks.front()));
  };
  const auto is_cut = [&](const Slot& slot) {
    return slot[0]->is("is_input") && is_taken_in_part(run, *slot[0]);
  };
  if (!rows(a).empty() && rows(a) == rows(b))
    return inputs(a) == inputs(b) || std::ranges::none_of(a.slots, is_cut);
  // One may load the batch and broadcast it, so that the other has no source of that form.
  const auto site = [](const Slot& slot) { return slot.front()->fields.at("site"); };
  return inputs(a) == inputs(b) && !std::ranges::equal(a.slots, b.slots, {}, site, site);
}

}  // namespace

std::string digests_of(const Entries& entries) {
  std::string digests;
  for (const Entry* entry : entries) {
    for (const StoredTensor& tensor : entry->tensors) digests += tensor.digest;
  }
  return digests;
}

bool is_taken_in_part(const RunLog& run, const Entry& source) {
  return source.is("is_loaded") && std::ranges::any_of(run.facts("pieces"), [&](const Entry* fact) {
           const std::vector<int64_t> lengths = fact->fields.at("lengths");
           return fact->step == source.step && fact->rank == source.rank &&
                  std::reduce(lengths.begin(), lengths.end()) <
                      fact->fields.at("rows").get<int64_t>();
         });
}

Entries history_of(const RunLog& run, const Entry& source) {
  Entries history;
  for (int step = run.first_step(); step <= run.last_step(); ++step) {
    for (const Entry* other : run.of_rank(Role::Source, step, source.rank)) {
      if (other->fields.at("use") == source.fields.at("use")) history.push_back(other);
    }
  }
  return history;
}

int first_stage_of(const RunLog& run, int step, int rank) {
  const auto is_fed = [&](int other) {
    return other >= 0 && run.find(Role::Input, step, other, "0") != nullptr;
  };
  // In any mesh of ranks, each run of first-stage ranks is followed by as long a run of each stage.
  int last = rank;
  while (last >= 0 && !is_fed(last)) --last;
  if (last < 0) return rank;
  int first = last;
  while (is_fed(first - 1)) --first;
  return first + (rank - first) % (last - first + 1);
}

std::vector<DataRank> data_ranks(const RunLog& run, int step) {
  std::vector<DataRank> shares;
  for (auto& [first, pipeline] : pipelines_of(run, step)) {
    const auto same = std::ranges::find_if(shares, [&](const DataRank& share) {
      return share_their_data(run, step, share, pipeline);
    });
    if (same == shares.end()) {
      shares.push_back(std::move(pipeline));
      continue;
    }
    same->ranks.insert(same->ranks.end(), pipeline.ranks.begin(), pipeline.ranks.end());
    std::ranges::sort(same->ranks);
  }
  return shares;
}

std::vector<size_t> all_shares(const RunLog& run) {
  std::vector<size_t> shares(data_ranks(run, run.first_step()).size());
  std::iota(shares.begin(), shares.end(), 0);
  return shares;
}

}  // namespace rankwise::check
