#include "checker/check/data_plan.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>

#include "checker/check/augmentation.h"
#include "checker/check/batch_relative.h"
#include "checker/check/blocks.h"
#include "checker/check/contents.h"
#include "checker/check/data_ranks.h"
#include "checker/check/source_history.h"

namespace rankwise::check {
namespace {

Shape row_shape(const Entry* source) {
  const Shape& shape = source->tensor().shape;
  return {shape.begin() + 1, shape.end()};
}

bool are_alike(const Entry* a, const Entry* b) {
  const auto form = [](const StoredTensor& t) {
    return std::pair(t.shape.size(), is_floating(t.dtype));
  };
  return std::ranges::equal(a->tensors, b->tensors, {}, form, form);
}

std::string lines_of(const std::vector<Slot>& slots) {
  std::set<std::string> lines;
  for (const Slot& slot : slots) lines.insert(slot.front()->fields.at("where").get<std::string>());
  return lines.empty() ? "no place that was found" : fmt::format("{}", fmt::join(lines, " and "));
}

/// The instances of one slot on all data ranks, microbatch by microbatch.
Entries interleaved(const std::vector<DataRank>& shares, size_t slot) {
  Entries sources;
  for (size_t microbatch = 0; microbatch < shares[0].slots[slot].size(); ++microbatch) {
    for (const DataRank& share : shares) sources.push_back(share.slots[slot][microbatch]);
  }
  return sources;
}

int64_t rows_of(const Slot& slot) { return slot[0]->tensor().shape.at(0); }

/// A draw that all ranks have alike, and that does not grow with the batch, as shared negatives.
bool keeps_its_length(const std::vector<DataRank>& shares, const DataRank& own, size_t slot) {
  const std::vector<Slot>& first = shares[0].slots;
  const auto is_alike = [&](const DataRank& share) {
    return digests_of(share.slots[slot]) == digests_of(first[slot]);
  };
  const Entry& source = *first[slot][0];
  // Ranks with one seed also draw alike for their rows, of which the reference may have as many.
  const bool may_be_per_row = source.is("has_rows") && !source.is("is_broadcast") &&
                              rows_of(first[0]) == rows_of(own.slots[0]);
  return source.is("is_drawn") && !may_be_per_row && shares.size() > 1 &&
         std::ranges::all_of(shares, is_alike) && rows_of(first[slot]) == rows_of(own.slots[slot]);
}

/// A global batch that all ranks load, to take a part each.
bool is_cut_among_ranks(const RunLog& run, const Entries& sources, const Entry& own) {
  const int64_t rows = rows_of({&own});
  return sources.size() > 1 && std::ranges::all_of(sources, [&](const Entry* source) {
           const Entry* input = run.find(Role::Input, source->step, source->rank, "0");
           const bool is_cut = is_taken_in_part(run, *source) ||
                               (input != nullptr && rows_of({input}) * std::ssize(sources) == rows);
           return source->is("is_loaded") && rows_of({source}) == rows && is_cut &&
                  digests_of({source}) == digests_of({sources[0]});
         });
}

bool has_a_batchs_length(const DataRank& share, const Entry& source) {
  return source.is("is_loaded") || std::ranges::any_of(share.slots, [&](const Slot& slot) {
           return slot[0]->is("is_input") && rows_of(slot) == source.tensor().shape.at(0);
         });
}

/// A mask or targets of a rank's rows by the gathered ones. That is program, however it was made.
bool is_by_pairs(const std::vector<DataRank>& shares, const DataRank& own, size_t slot) {
  const Entry& source = *shares[0].slots[slot][0];
  const Shape& shape = source.tensor().shape;
  const int64_t rows = rows_of(own.slots[slot]);
  const auto is_as_wide = [&](const Slot& other) {
    return other[0]->is("is_input") && std::ranges::count(row_shape(other[0]), shape[1]) > 0;
  };
  return shares.size() > 1 && !source.is("is_loaded") && !source.is("is_drawn") &&
         shape.size() == 2 && shape[1] == shape[0] * std::ssize(shares) &&
         own.slots[slot][0]->tensor().shape == Shape{rows, rows} &&
         (rows != shape[1] || std::ranges::none_of(shares[0].slots, is_as_wide));
}

class Planner {
 public:
  Planner(const RunLog& candidate, const RunLog& probe, const DataChoice& choice)
      : candidate_(candidate), probe_(probe), choice_(choice) {
    std::ranges::set_intersection(constants_of(candidate), constants_of(probe),
                                  std::inserter(constants_, constants_.end()));
    plan_.leaves_derived = !choice.takes_derived && has_derived(candidate) && has_derived(probe);
  }

  DataPlan run() {
    const int first = candidate_.first_step();
    const Contents theirs = contents_of(candidate_, first);
    const Contents own = contents_of(probe_, first);
    plan_.replica_ratio = static_cast<double>(data_ranks(candidate_, first).size()) /
                          static_cast<double>(data_ranks(probe_, first).size());
    plan_.lacks_rows = plan_.replica_ratio == 1 && candidate_.world() > probe_.world() &&
                       rows_in(candidate_, first) < rows_in(probe_, first);
    // A resumed run must go on with the batches of the unbroken one, if they are as large.
    const bool is_resumed = probe_.header().at("skipped_steps") > 0;
    const bool is_forced = !choice_.shares.empty();
    plan_.is_same_batch = !is_forced && own.count > 0 && (is_resumed || has_same_batch(first)) &&
                          theirs.count == own.count && !is_ragged(candidate_) && !is_ragged(probe_);
    for (int step = first; step <= std::min(candidate_.last_step(), probe_.last_step()); ++step) {
      const int64_t rows = rows_in(probe_, step);
      const int64_t more_rows = rows_in(candidate_, step) - rows;
      plan_.is_same_size &= rows > 0 && more_rows == 0;
      plan_.may_have_filler &= 0 <= more_rows && 2 * more_rows < rows;
      plan_.has_same_inputs = plan_.has_same_inputs && has_same_inputs(step);
      plan_.has_same_repeats = plan_.has_same_repeats && has_same_repeats(step);
      if (choice_.keeps_own) continue;
      if (!plan_.is_same_batch) {
        if (!is_forced) doubt_late_batch(step);
        if (is_forced || !keeps_own_data(step)) plan_step(step);
      } else if (has_same_batch(step)) {
        doubt_windows(step);
      } else if (is_resumed) {
        plan_.steps_with_other_data.insert(step);
      } else {
        plan_parted_step(step);
      }
    }
    if (plan_.leaves_derived && plan_.replacements.empty()) doubt_derived_draws();
    plan_.may_have_filler &= !plan_.is_same_size;
    return std::move(plan_);
  }

 private:
  /// Without the constants that both runs have, such as class weights: those are program.
  std::vector<DataRank> shares_of(const RunLog& run, int step) const {
    std::vector<DataRank> shares = data_ranks(run, step);
    for (DataRank& share : shares) {
      const int64_t rows = share.slots.empty() ? 0 : rows_of(share.slots[0]);
      std::erase_if(share.slots, [&](const Slot& slot) {
        return constants_.contains(digests_of({slot[0]})) ||
               (plan_.leaves_derived && is_derived(run, *slot[0])) ||
               (rows_of(slot) != rows && never_changes(run, *slot[0]));
      });
    }
    return shares;
  }

  Entries sources_of(const RunLog& run, int step) const {
    Entries sources;
    for (const DataRank& share : shares_of(run, step)) {
      for (const Slot& slot : share.slots) sources.insert(sources.end(), slot.begin(), slot.end());
    }
    return sources;
  }

  int64_t rows_in(const RunLog& run, int step) const {
    int64_t rows = 0;
    for (const DataRank& share : shares_of(run, step)) {
      if (share.slots.empty()) continue;
      for (const Entry* source : share.slots[0]) rows += source->tensor().shape.at(0);
    }
    return rows;
  }

  Contents contents_of(const RunLog& run, int step) const {
    return check::contents_of(run, sources_of(run, step));
  }

  StepSources step_of(const RunLog& run, int step) const { return {run, sources_of(run, step)}; }

  bool has_turned_rows(int step) const {
    return have_turned_rows(step_of(candidate_, step), step_of(probe_, step));
  }

  bool has_same_batch(int step) const {
    return contents_of(candidate_, step) == contents_of(probe_, step) && !has_turned_rows(step);
  }

  /// The batches were the same in the first step, and are not in this one.
  void plan_parted_step(int step) {
    // Dropout takes more or fewer numbers from a generator that may also make the batches.
    if (!candidate_.all(Role::Draw, candidate_.first_step()).empty()) return plan_step(step);
    switch (late_augmentation(step_of(candidate_, step), step_of(probe_, step))) {
      case Augmentation::Seen:
        return plan_step(step);
      case Augmentation::Possible:
        plan_.doubts[step] = {fmt::format(
            "the batch at {} is not the reference's, although the first step's was. If a random "
            "augmentation explains that, turn it off or set num_workers=0",
            lines_of(shares_of(candidate_, step)[0].slots))};
        return;
      case Augmentation::None:
        plan_.steps_with_other_data.insert(step);
    }
  }

  std::set<int64_t> draws_behind(const RunLog& run, int step) const {
    std::set<int64_t> digests;
    for (const Entry* source : sources_of(run, step))
      digests.merge(source->fields.at("draws").get<std::set<int64_t>>());
    return digests;
  }

  bool has_same_inputs(int step) const {
    const Contents fed = inputs_of(probe_, step);
    return fed.count > 0 && fed == inputs_of(candidate_, step);
  }

  bool has_same_repeats(int step) const {
    const auto fed = [&](const RunLog& run) {
      return check::contents_of(run, run.all(Role::Input, step));
    };
    return probe_.world() == 1 && fed(probe_) == fed(candidate_);
  }

  /// Where the models get the same rows, what is read along with those is not free to differ.
  bool keeps_own_data(int step) {
    if (!has_same_inputs(step) || has_turned_rows(step) || is_ragged(candidate_) ||
        is_ragged(probe_))
      return false;
    const auto are_same = [&](const auto& is_chosen) {
      const auto contents = [&](const RunLog& run) {
        Entries sources = sources_of(run, step);
        std::erase_if(sources, [&](const Entry* source) { return !is_chosen(run, *source); });
        return check::contents_of(run, sources);
      };
      return contents(candidate_) == contents(probe_);
    };
    const auto is_drawn = [](const RunLog& run, const Entry& it) {
      return it.is("is_drawn") && !is_from_a_table(run, it);
    };
    if (!are_same(is_drawn) && draws_behind(candidate_, step) != draws_behind(probe_, step))
      return false;
    // What a DataLoader, Python or NumPy makes may have been drawn unseen.
    if (!are_same([](const RunLog& run, const Entry& it) {
          return it.is("is_loaded") || !is_from_a_table(run, it);
        })) {
      doubt(step,
            fmt::format(
                "the ranks' batches at {} have the reference's inputs, and other values beside "
                "them. Either those do not belong to their rows, or they are drawn unseen",
                lines_of(shares_of(candidate_, step)[0].slots)));
    }
    return true;
  }

  /// As where all ranks run one whole graph, and a DataLoader deals out the nodes for the loss.
  void doubt_late_batch(int step) {
    if (!has_same_inputs(step)) return;
    const int64_t theirs = loaded_in(candidate_, step).count;
    const int64_t own = loaded_in(probe_, step).count;
    if (theirs == own || theirs == 0 || own == 0) return;
    doubt(step,
          "the model gets the reference's input, and the ranks load a batch of another size for "
          "its loss, which is not followed. Give the reference the global batch size");
  }

  /// Padding depends on the split, so batches of uneven lengths cannot be held to stay the same.
  bool is_ragged(const RunLog& run) const {
    std::map<std::string, std::set<Shape>> shapes_by_use;
    for (int step = run.first_step(); step <= run.last_step(); ++step) {
      for (const Entry* source : sources_of(run, step))
        shapes_by_use[source->fields.at("use")].insert(row_shape(source));
    }
    return std::ranges::any_of(shapes_by_use,
                               [](const auto& use) { return use.second.size() > 1; });
  }

  void doubt(int step, std::string text) {
    plan_.doubts.try_emplace(step, Doubt{std::move(text), Proof::Gradient});
  }

  static bool pair_up(const std::vector<DataRank>& shares, const std::vector<Slot>& own) {
    return !own.empty() && std::ranges::all_of(shares, [&](const DataRank& share) {
      const auto size = [](const Slot& slot) { return slot.size(); };
      const auto is_alike = [](const Slot& slot, const Slot& other) {
        return std::ranges::all_of(slot, [&](const Entry* it) { return are_alike(it, other[0]); });
      };
      return std::ranges::equal(share.slots, shares[0].slots, {}, size, size) &&
             std::ranges::equal(share.slots, own, is_alike);
    });
  }

  std::vector<DataRank> chosen_shares(int step) const {
    const std::vector<DataRank> all = shares_of(candidate_, step);
    std::vector<DataRank> chosen;
    chosen.reserve(choice_.shares.size());
    for (const size_t share : choice_.shares) chosen.push_back(all[share % all.size()]);
    return chosen.empty() ? all : chosen;
  }

  void plan_step(int step) {
    const bool is_one_share = choice_.shares.size() == 1;
    const std::vector<DataRank> theirs = chosen_shares(step);
    const std::vector<DataRank> own = shares_of(probe_, step);
    const std::vector<Slot>& slots = own[0].slots;
    if (!pair_up(theirs, slots) || !pair_up(own, slots)) {
      const bool has_no_data = slots.empty() && sources_of(candidate_, step).empty();
      if (has_no_data && candidate_.all(Role::Input, step).empty()) {
        return doubt(step,
                     "no tensor is passed to the model, so its data was neither seen nor followed. "
                     "Pass the batch as tensors");
      }
      if (has_no_data || (!is_one_share && has_same_inputs(step))) return;
      const std::string lines = lines_of(theirs[0].slots);
      return doubt(step,
                   fmt::format("the data cannot be followed: the reference makes it at {}, "
                               "and the ranks in another form{}. Take the batches from a "
                               "DataLoader as they are, or give both runs the same global batch",
                               lines_of(slots), lines == lines_of(slots) ? "" : ", at " + lines));
    }
    std::vector<std::pair<const Entry*, Batch>> dealt;
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      const Entries places = interleaved(own, slot);
      const Entries sources = interleaved(theirs, slot);
      if (std::ranges::any_of(theirs, [&](const DataRank& it) { return peers_differ(it, slot); })) {
        doubt(step, fmt::format("the tensor made at {} differs between ranks that have the same "
                                "inputs. Give both runs the same global batch",
                                lines_of({sources})));
        continue;
      }
      if (is_from_a_changing_table(candidate_, *sources[0])) {
        doubt_tables(step, sources);
        continue;
      }
      if (is_by_pairs(theirs, own[0], slot)) {
        doubt(step, fmt::format("the tensor made at {} has a value for each pair of rows, and so "
                                "is not followed. If it is right, compute it with torch from the "
                                "batch's tensors, and index it with arange",
                                lines_of({sources})));
        continue;
      }
      if (places.size() == 1 && is_cut_among_ranks(candidate_, sources, *places[0])) {
        dealt.emplace_back(places[0], deal({sources[0]}, 1)[0]);
        plan_.doubts_if_interleaved[step] = fmt::format(
            "the ranks share the batch at {}, and take their rows in turns, while what they add "
            "to them is joined rank by rank. Deal each rank a run of rows",
            lines_of({sources}));
        continue;
      }
      if (has_rows_by_chance(candidate_, *sources[0], probe_, *places[0])) {
        plan_.doubts[step] = {fmt::format(
            "a draw for the tensor at {} happens to be as long as a batch, and so cannot be "
            "followed. Check another batch size",
            lines_of({places}))};
        continue;
      }
      if (!sources[0]->is("is_per_row") || keeps_its_length(theirs, own[0], slot)) {
        if (const auto shared = shared_by(step, sources)) {
          for (const Entry* place : places) dealt.emplace_back(place, *shared);
        }
        continue;
      }
      if (!has_a_batchs_length(theirs[0], *sources[0])) {
        plan_.doubts_if_interleaved.try_emplace(
            step, fmt::format("the tensor made at {} has several rows for each example, which were "
                              "joined rank by rank, and the model's input has them in blocks. Make "
                              "it with the examples first, and reshape it",
                              lines_of({sources})));
      }
      if (sources.size() > places.size()) {
        if (auto relative = doubt_batch_relative(candidate_, sources)) {
          plan_.doubts.try_emplace(step, std::move(*relative));
          plan_.lines_relative_to_batch.insert(lines_of({sources}));
        }
      }
      // A share is run in its own microbatches, over again if the reference takes more.
      const bool repeats = is_one_share && places.size() % sources.size() == 0;
      const std::vector<Batch> batches = deal(sources, std::ssize(repeats ? sources : places));
      if (batches.empty()) {
        return doubt(step, fmt::format("the rows made at {} do not divide among the reference's {} "
                                       "microbatches. Give it a count that divides the batch",
                                       lines_of({slots[slot]}), places.size()));
      }
      const int64_t blocks = blocks_in(probe_, *places[0], choice_.blocks);
      plan_.has_blocks |= blocks > 1;
      for (size_t i = 0; i < places.size(); ++i)
        dealt.emplace_back(places[i], in_blocks(batches[i % batches.size()], blocks));
    }
    Padding padding = Padding::None;
    for (const auto& [place, batch] : dealt) {
      replace(step, *place, batch, own);
      padding = std::max(padding, padding_of(candidate_, batch));
    }
    if (padding != Padding::None) plan_.padded_steps.insert(step);
    if (padding == Padding::Unmasked) {
      doubt(step, fmt::format("the ranks' batches at {} have different lengths, and were padded "
                              "to be joined. Pad them to one length",
                              lines_of(slots)));
    }
  }

  /// Where no rows are followed, no other order of them can show whether a tensor was drawn.
  void doubt_derived_draws() {
    for (int step = candidate_.first_step(); step <= candidate_.last_step(); ++step) {
      for (const Entry* source : candidate_.all(Role::Source, step)) {
        if (!is_derived(candidate_, *source) || !source->is("is_after_plain_draw")) continue;
        doubt(step, fmt::format("the tensor made at {} may have been drawn by Python or NumPy. "
                                "Draw it with torch",
                                lines_of({{source}})));
      }
    }
  }

  /// Runs that hold the same table may still cut other windows from it.
  void doubt_windows(int step) {
    const int other = step == candidate_.first_step() ? step + 1 : step - 1;
    const Entries sources = sources_of(candidate_, step);
    const auto is_table = [&](const Entry* it) {
      return it->is("is_input") && candidate_.find(Role::Source, other, it->rank, it->name);
    };
    const auto table = std::ranges::find_if(sources, is_table);
    if (table == sources.end() || has_same_inputs(step) ||
        inputs_of(candidate_, step) == inputs_of(candidate_, other))
      return;
    doubt(step, fmt::format("the ranks cut other windows than the reference from the table made at "
                            "{}, and only its rows are followed. Take the windows from a "
                            "DataLoader, or give the reference the same ones",
                            lines_of({{*table}})));
  }

  void doubt_tables(int step, const Entries& sources) {
    const auto tables = [](const Entry* source) { return source->fields.at("tables"); };
    if (std::ranges::count(sources, tables(sources[0]), tables) == std::ssize(sources)) return;
    doubt(step, fmt::format("the table that is indexed at {} differs between ranks or "
                            "microbatches. Compute it from the global batch",
                            lines_of({sources})));
  }

  /// As where all ranks run one graph, and each takes the loss on nodes of its own.
  bool peers_differ(const DataRank& share, size_t slot) const {
    const Entry& first = *share.slots[slot][0];
    if (first.is("has_rows")) return false;
    const std::string digests = digests_of(share.slots[slot]);
    return std::ranges::any_of(share.ranks, [&](int rank) {
      Entries theirs = candidate_.of_rank(Role::Source, first.step, rank);
      std::erase_if(theirs,
                    [&](const Entry* it) { return it->fields["use"] != first.fields["use"]; });
      return !theirs.empty() && digests_of(theirs) != digests;
    });
  }

  /// A tensor that has no row for each example is followed only if it is drawn, and alike on all
  /// ranks. Any other is program, as a count or a scheduled coefficient is.
  std::optional<Batch> shared_by(int step, const Entries& sources) {
    const auto digest = [](const Entry* source) { return source->tensor().digest; };
    if (std::ranges::count(sources, digest(sources[0]), digest) != std::ssize(sources)) {
      plan_.doubts[step] = {fmt::format(
          "the tensor made at {} differs between ranks or microbatches, and has no row for each "
          "example. Make it the same for all, or make one for each row",
          lines_of({sources}))};
    }
    if (!sources[0]->is("may_be_drawn")) return std::nullopt;
    return deal({sources[0]}, 1)[0];
  }

  void replace(int step, const Entry& place, const Batch& batch, const std::vector<DataRank>& own) {
    const std::string line = place.fields.at("where");
    plan_.lines.insert(line);
    if (place.is("is_from_a_model")) {
      plan_.lines_after_models.insert(line);
    } else if (place.is("is_reworked")) {
      plan_.lines_reworked.insert(line);
    }
    plan_.replacements[{place.rank, place.name}] = batch;
    for (const DataRank& share : own) {
      if (std::ranges::count(share.ranks, place.rank) == 0) continue;
      for (const Entry* peers : probe_.all(Role::Source, step)) {
        if (peers->rank != place.rank && std::ranges::count(share.ranks, peers->rank) > 0 &&
            digests_of({peers}) == digests_of({&place}))
          plan_.replacements[{peers->rank, peers->name}] = batch;
      }
    }
    if (row_shape(batch[0].source) != row_shape(&place) && !is_ragged(candidate_)) {
      doubt(step, fmt::format("the ranks' batches at {} were joined along their first dimension, "
                              "but differ from the reference's in another. Make whole batches "
                              "with the examples first, and slice them afterwards",
                              line));
    }
  }

  const RunLog& candidate_;
  const RunLog& probe_;
  const DataChoice& choice_;
  std::set<std::string> constants_;
  DataPlan plan_;
};

}  // namespace

DataPlan plan_data(const RunLog& candidate, const RunLog& probe, const DataChoice& choice) {
  return Planner(candidate, probe, choice).run();
}

}  // namespace rankwise::check
