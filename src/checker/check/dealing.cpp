#include "checker/check/dealing.h"

#include <fmt/format.h>
#include <algorithm>

#include "checker/check/batch_relative.h"
#include "checker/check/blocks.h"
#include "checker/check/source_history.h"

namespace rankwise::check {
namespace {

bool are_alike(const Entry* a, const Entry* b) {
  const auto form = [](const StoredTensor& t) {
    return std::pair(t.shape.size(), is_floating(t.dtype));
  };
  return std::ranges::equal(a->tensors, b->tensors, {}, form, form);
}

/// The instances of one slot on all data ranks, microbatch by microbatch.
Entries interleaved(const std::vector<DataRank>& shares, size_t slot) {
  Entries sources;
  for (size_t microbatch = 0; microbatch < shares[0].slots[slot].size(); ++microbatch) {
    for (const DataRank& share : shares) sources.push_back(share.slots[slot][microbatch]);
  }
  return sources;
}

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

/// As where the first rank adds one boundary condition to its loss, and the last another.
bool are_for_other_terms(const Entries& sources) {
  return std::ranges::any_of(sources, [&](const Entry* it) {
    return !it->is("is_loaded") && it->fields.at("use") != sources[0]->fields.at("use");
  });
}

bool pair_up(const std::vector<DataRank>& shares, const std::vector<Slot>& own) {
  return !own.empty() && std::ranges::all_of(shares, [&](const DataRank& share) {
    const auto size = [](const Slot& slot) { return slot.size(); };
    const auto is_alike = [](const Slot& slot, const Slot& other) {
      return std::ranges::all_of(slot, [&](const Entry* it) { return are_alike(it, other[0]); });
    };
    return std::ranges::equal(share.slots, shares[0].slots, {}, size, size) &&
           std::ranges::equal(share.slots, own, is_alike);
  });
}

std::vector<DataRank> chosen_of(const std::vector<DataRank>& all, const DataChoice& choice) {
  std::vector<DataRank> chosen;
  chosen.reserve(choice.shares.size());
  for (const size_t share : choice.shares) chosen.push_back(all[share % all.size()]);
  return chosen.empty() ? all : chosen;
}

class Dealer {
 public:
  Dealer(int step, const RunData& candidate, const RunData& reference, const DataChoice& choice,
         DataPlan& plan)
      : step_(step),
        data_(candidate),
        candidate_(candidate.log()),
        probe_(reference.log()),
        choice_(choice),
        theirs_(chosen_of(candidate.shares(step), choice)),
        own_(reference.shares(step)),
        plan_(plan) {}

  void run() {
    const std::vector<Slot>& slots = own_[0].slots;
    if (!pair_up(theirs_, slots) || !pair_up(own_, slots)) return doubt_other_form();
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      const Entries places = interleaved(own_, slot);
      const Entries sources = interleaved(theirs_, slot);
      if (is_left_to_the_reference(slot, sources) || is_dealt_whole(slot, sources, places))
        continue;
      doubt_joining(sources, places);
      if (!deal_rows(sources, places)) {
        return doubt(
            fmt::format("the rows made at {} do not divide among the reference's {} "
                        "microbatches. Give it a count that divides the batch",
                        lines_of({slots[slot]}), places.size()));
      }
    }
    Padding padding = Padding::None;
    for (const auto& [place, batch] : dealt_) {
      replace(*place, batch);
      padding = std::max(padding, padding_of(candidate_, batch));
    }
    if (padding != Padding::None) plan_.padded_steps.insert(step_);
    if (padding == Padding::Unmasked) {
      doubt(
          fmt::format("the ranks' batches at {} have different lengths, and were padded to be "
                      "joined. Pad them to one length",
                      lines_of(slots)));
    }
  }

 private:
  bool is_one_share() const { return choice_.shares.size() == 1; }

  void doubt(std::string text) { plan_.doubt(step_, std::move(text)); }

  void doubt_other_form() {
    const std::vector<Slot>& slots = own_[0].slots;
    const bool has_no_data = slots.empty() && data_.sources(step_).empty();
    if (has_no_data && candidate_.all(Role::Input, step_).empty()) {
      return doubt(
          "no tensor is passed to the model, so its data was neither seen nor followed. "
          "Pass the batch as tensors");
    }
    if (has_no_data || (!is_one_share() && have_same_inputs(candidate_, probe_, step_))) return;
    const std::string lines = lines_of(theirs_[0].slots);
    doubt(
        fmt::format("the data cannot be followed: the reference makes it at {}, "
                    "and the ranks in another form{}. Take the batches from a "
                    "DataLoader as they are, or give both runs the same global batch",
                    lines_of(slots), lines == lines_of(slots) ? "" : ", at " + lines));
  }

  bool is_left_to_the_reference(size_t slot, const Entries& sources) {
    if (std::ranges::any_of(theirs_, [&](const DataRank& it) { return peers_differ(it, slot); })) {
      doubt(
          fmt::format("the tensor made at {} differs between ranks that have the same "
                      "inputs. Give both runs the same global batch",
                      lines_of({sources})));
    } else if (is_from_a_changing_table(candidate_, *sources[0])) {
      doubt_tables(sources);
    } else if (is_by_pairs(theirs_, own_[0], slot)) {
      doubt(
          fmt::format("the tensor made at {} has a value for each pair of rows, and so "
                      "is not followed. If it is right, compute it with torch from the "
                      "batch's tensors, and index it with arange",
                      lines_of({sources})));
    } else {
      return false;
    }
    return true;
  }

  /// Settles a slot whose tensors are not joined: one rank's stands for all, or none does.
  bool is_dealt_whole(size_t slot, const Entries& sources, const Entries& places) {
    if (places.size() == 1 && is_cut_among_ranks(candidate_, sources, *places[0])) {
      dealt_.emplace_back(places[0], deal({sources[0]}, 1)[0]);
      plan_.doubts_if_interleaved[step_] = fmt::format(
          "the ranks share the batch at {}, and take their rows in turns, while what they add "
          "to them is joined rank by rank. Deal each rank a run of rows",
          lines_of({sources}));
    } else if (has_rows_by_chance(candidate_, *sources[0], probe_, *places[0])) {
      plan_.doubts[step_] = {fmt::format(
          "a draw for the tensor at {} happens to be as long as a batch, and so cannot be "
          "followed. Check another batch size",
          lines_of({places}))};
    } else if (!sources[0]->is("is_per_row") || keeps_its_length(theirs_, own_[0], slot)) {
      if (const auto shared = shared_by(sources, *places[0])) {
        for (const Entry* place : places) dealt_.emplace_back(place, *shared);
      }
    } else {
      return false;
    }
    return true;
  }

  void doubt_joining(const Entries& sources, const Entries& places) {
    if (!has_a_batchs_length(theirs_[0], *sources[0])) {
      plan_.doubts_if_interleaved.try_emplace(
          step_, fmt::format("the tensor made at {} has several rows for each example, which were "
                             "joined rank by rank, and the model's input has them in blocks. Make "
                             "it with the examples first, and reshape it",
                             lines_of({sources})));
    }
    if (are_for_other_terms(sources)) {
      plan_.joins_other_uses = true;
      doubt(
          fmt::format("the ranks use the tensors made at {} in different places, and they were "
                      "joined as one batch. Let all ranks take a share of each term",
                      lines_of({sources})));
    }
    if (sources.size() <= places.size()) return;
    if (auto relative = doubt_batch_relative(candidate_, sources)) {
      plan_.doubts.try_emplace(step_, std::move(*relative));
      plan_.lines_relative_to_batch.insert(lines_of({sources}));
    }
  }

  /// False if they do not divide among the places.
  bool deal_rows(const Entries& sources, const Entries& places) {
    // A share is run in its own microbatches, over again if the reference takes more.
    const bool repeats = is_one_share() && places.size() % sources.size() == 0;
    const std::vector<Batch> batches = deal(sources, std::ssize(repeats ? sources : places));
    if (batches.empty()) return false;
    const int64_t blocks = blocks_in(probe_, *places[0], choice_.blocks);
    plan_.has_blocks |= blocks > 1;
    for (size_t i = 0; i < places.size(); ++i)
      dealt_.emplace_back(places[i], in_blocks(batches[i % batches.size()], blocks));
    return true;
  }

  void doubt_tables(const Entries& sources) {
    const auto tables = [](const Entry* source) { return source->fields.at("tables"); };
    if (std::ranges::count(sources, tables(sources[0]), tables) == std::ssize(sources)) return;
    doubt(
        fmt::format("the table that is indexed at {} differs between ranks or "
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
  std::optional<Batch> shared_by(const Entries& sources, const Entry& place) {
    const auto digest = [](const Entry* source) { return source->tensor().digest; };
    if (std::ranges::count(sources, digest(sources[0]), digest) != std::ssize(sources)) {
      plan_.doubts[step_] = {fmt::format(
          "the tensor made at {} differs between ranks or microbatches, and has no row for each "
          "example. Make it the same for all, or make one for each row",
          lines_of({sources}))};
      if (sources[0]->tensor().shape != place.tensor().shape) return std::nullopt;
    }
    if (!sources[0]->is("may_be_drawn")) return std::nullopt;
    return deal({sources[0]}, 1)[0];
  }

  void replace(const Entry& place, const Batch& batch) {
    const std::string line = place.fields.at("where");
    plan_.lines.insert(line);
    if (place.is("is_from_a_model")) {
      plan_.lines_after_models.insert(line);
    } else if (place.is("is_reworked")) {
      plan_.lines_reworked.insert(line);
    }
    plan_.replacements[{place.rank, place.name}] = batch;
    for (const DataRank& share : own_) {
      if (std::ranges::count(share.ranks, place.rank) == 0) continue;
      for (const Entry* peers : probe_.all(Role::Source, step_)) {
        if (peers->rank != place.rank && std::ranges::count(share.ranks, peers->rank) > 0 &&
            digests_of({peers}) == digests_of({&place}))
          plan_.replacements[{peers->rank, peers->name}] = batch;
      }
    }
    if (row_shape(batch[0].source) != row_shape(&place) && !data_.is_ragged()) {
      doubt(
          fmt::format("the ranks' batches at {} were joined along their first dimension, "
                      "but differ from the reference's in another. Make whole batches "
                      "with the examples first, and slice them afterwards",
                      line));
    }
  }

  int step_;
  const RunData& data_;
  const RunLog& candidate_;
  const RunLog& probe_;
  const DataChoice& choice_;
  std::vector<DataRank> theirs_;
  std::vector<DataRank> own_;
  std::vector<std::pair<const Entry*, Batch>> dealt_;
  DataPlan& plan_;
};

}  // namespace

void deal_step(int step, const RunData& candidate, const RunData& reference,
               const DataChoice& choice, DataPlan& plan) {
  Dealer(step, candidate, reference, choice, plan).run();
}

}  // namespace rankwise::check
