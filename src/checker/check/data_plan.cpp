#include "checker/check/data_plan.h"

#include <fmt/format.h>
#include <algorithm>

#include "checker/check/augmentation.h"
#include "checker/check/contents.h"
#include "checker/check/dealing.h"
#include "checker/check/run_data.h"
#include "checker/check/source_history.h"

namespace rankwise::check {
namespace {

class Planner {
 public:
  Planner(const RunData& theirs, const RunData& own, const DataChoice& choice)
      : theirs_(theirs), own_(own), candidate_(theirs.log()), probe_(own.log()), choice_(choice) {
    plan_.leaves_derived = own.leaves_derived();
  }

  DataPlan run() {
    const int first = candidate_.first_step();
    const Contents theirs = theirs_.contents(first);
    const Contents own = own_.contents(first);
    plan_.replica_ratio = static_cast<double>(data_ranks(candidate_, first).size()) /
                          static_cast<double>(data_ranks(probe_, first).size());
    plan_.lacks_rows = plan_.replica_ratio == 1 && candidate_.world() > probe_.world() &&
                       theirs_.rows(first) < own_.rows(first);
    // A resumed run must go on with the batches of the unbroken one, if they are as large.
    const bool is_resumed = probe_.header().at("skipped_steps") > 0;
    const bool is_forced = !choice_.shares.empty();
    plan_.is_same_batch = !is_forced && own.count > 0 && (is_resumed || has_same_batch(first)) &&
                          theirs.count == own.count && !theirs_.is_ragged() && !own_.is_ragged();
    for (int step = first; step <= std::min(candidate_.last_step(), probe_.last_step()); ++step) {
      const int64_t rows = own_.rows(step);
      const int64_t more_rows = theirs_.rows(step) - rows;
      plan_.is_same_size &= rows > 0 && more_rows == 0;
      plan_.may_have_filler &= 0 <= more_rows && 2 * more_rows < rows;
      plan_.has_same_inputs = plan_.has_same_inputs && has_same_inputs(step);
      plan_.has_same_repeats = plan_.has_same_repeats && has_same_repeats(step);
      if (choice_.keeps_own) continue;
      if (!plan_.is_same_batch) {
        if (!is_forced) doubt_late_batch(step);
        if (is_forced ||
            !(keeps_own_data(step) || keeps_own_preparation(step) || keeps_own_dataset(step)))
          plan_step(step);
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
  void plan_step(int step) { deal_step(step, theirs_, own_, choice_, plan_); }

  bool is_drawn_apart(int step) const {
    return are_drawn_apart({candidate_, theirs_.sources(step)}, {probe_, own_.sources(step)});
  }

  bool has_same_batch(int step) const {
    return theirs_.contents(step) == own_.contents(step) && !is_drawn_apart(step);
  }

  /// The batches were the same in the first step, and are not in this one.
  void plan_parted_step(int step) {
    // Dropout takes more or fewer numbers from a generator that may also make the batches.
    const auto draws_beside = [&](const Entry* it) {
      return it->step <= step && it->is("draws_beside_passes");
    };
    if (!candidate_.all(Role::Draw, candidate_.first_step()).empty() &&
        std::ranges::any_of(candidate_.facts("step"), draws_beside))
      return plan_step(step);
    switch (late_augmentation({candidate_, theirs_.sources(step)}, {probe_, own_.sources(step)})) {
      case Augmentation::Seen:
        return plan_step(step);
      case Augmentation::Possible:
        plan_.doubts[step] = {fmt::format(
            "the batch at {} is not the reference's, although the first step's was. If a random "
            "augmentation explains that, turn it off, or draw with torch and num_workers=0",
            lines_of(theirs_.shares(step)[0].slots))};
        return;
      case Augmentation::None:
        plan_.steps_with_other_data.insert(step);
    }
  }

  bool has_same_inputs(int step) const { return have_same_inputs(candidate_, probe_, step); }

  bool has_same_repeats(int step) const {
    const auto fed = [&](const RunLog& run) {
      return contents_of(run, run.all(Role::Input, step));
    };
    return probe_.world() == 1 && fed(probe_) == fed(candidate_);
  }

  /// Where the models get the same rows, what is read along with those is not free to differ.
  bool keeps_own_data(int step) {
    if (!has_same_inputs(step) || is_drawn_apart(step) || theirs_.is_ragged() || own_.is_ragged())
      return false;
    const auto are_same = [&](const auto& is_chosen) {
      const auto contents = [&](const RunData& data) {
        const RunLog& run = data.log();
        Entries sources = data.sources(step);
        std::erase_if(sources, [&](const Entry* source) { return !is_chosen(run, *source); });
        return contents_of(run, sources);
      };
      return contents(theirs_) == contents(own_);
    };
    if (!are_same(is_drawn_anew) &&
        draws_behind(theirs_.sources(step)) != draws_behind(own_.sources(step)))
      return false;
    // What a DataLoader, Python or NumPy makes may have been drawn unseen.
    if (!are_same([](const RunLog& run, const Entry& it) {
          return it.is("is_loaded") || !is_from_a_table(run, it);
        })) {
      plan_.doubt(
          step, fmt::format(
                    "the ranks' batches at {} have the reference's inputs, and other values beside "
                    "them. Either those do not belong to their rows, or they are drawn unseen",
                    lines_of(theirs_.shares(step)[0].slots)));
    }
    return true;
  }

  /// Nor is what Python or NumPy makes of the same examples, with no draw.
  bool keeps_own_preparation(int step) {
    const auto those = [&](const RunData& data, const char* flag) {
      Entries sources = data.sources(step);
      std::erase_if(sources, [&](const Entry* source) { return !source->is(flag); });
      return sources;
    };
    const auto contents = [&](const RunData& data, const char* flag) {
      return contents_of(data.log(), those(data, flag));
    };
    const Contents theirs = contents(theirs_, "is_prepared_outside");
    const Contents own = contents(own_, "is_prepared_outside");
    if (theirs == own || theirs.count != own.count || theirs_.is_ragged() || own_.is_ragged() ||
        those(own_, "is_loaded").empty() || is_drawn_apart(step) ||
        contents(theirs_, "is_loaded") != contents(own_, "is_loaded") ||
        indices_of(those(theirs_, "is_loaded")) != indices_of(those(own_, "is_loaded")))
      return false;
    plan_.doubt(step,
                fmt::format("the ranks load the reference's examples, and Python or NumPy makes "
                            "other values of them at {}. Look for a statistic or a table "
                            "that is a rank's own",
                            lines_of({those(own_, "is_prepared_outside")})));
    return true;
  }

  /// Nor is what a DataLoader fetches by the same indices, where nothing was drawn apart.
  bool keeps_own_dataset(int step) {
    const Entries theirs = theirs_.sources(step);
    const Entries own = own_.sources(step);
    const auto is_fetched = [](const Entry* it) {
      return it->is("is_loaded") && !may_have_drawn_in_loader(it) &&
             it->fields.at("ingredients").empty();
    };
    if (!std::ranges::all_of(theirs, is_fetched) || !std::ranges::all_of(own, is_fetched) ||
        indices_of(own).empty() || indices_of(theirs) != indices_of(own) || theirs_.is_ragged() ||
        own_.is_ragged() || theirs_.contents(step).count != own_.contents(step).count ||
        !have_drawn_alike(candidate_, probe_))
      return false;
    plan_.doubt(
        step, fmt::format(
                  "the ranks fetch the reference's indices at {}, and get other values. Look for a "
                  "vocabulary or a statistic that each rank takes from its own shard",
                  lines_of({own})));
    return true;
  }

  /// As where all ranks run one whole graph, and a DataLoader deals out the nodes for the loss.
  void doubt_late_batch(int step) {
    if (!has_same_inputs(step)) return;
    const int64_t theirs = loaded_in(candidate_, step).count;
    const int64_t own = loaded_in(probe_, step).count;
    if (theirs == own || theirs == 0 || own == 0) return;
    plan_.doubt(
        step,
        "the model gets the reference's input, and the ranks load a batch of another size for "
        "its loss, which is not followed. Give the reference the global batch size");
  }

  /// Where no rows are followed, no other order of them can show whether a tensor was drawn.
  void doubt_derived_draws() {
    for (int step = candidate_.first_step(); step <= candidate_.last_step(); ++step) {
      for (const Entry* source : candidate_.all(Role::Source, step)) {
        if (!is_derived(candidate_, *source) || !source->is("is_after_plain_draw")) continue;
        plan_.doubt(step,
                    fmt::format("the tensor made at {} may have been drawn by Python or NumPy. "
                                "Draw it with torch",
                                lines_of({{source}})));
      }
    }
  }

  /// Runs that hold the same table may still cut other windows from it.
  void doubt_windows(int step) {
    const int other = step == candidate_.first_step() ? step + 1 : step - 1;
    const Entries sources = theirs_.sources(step);
    const auto is_table = [&](const Entry* it) {
      return it->is("is_input") && candidate_.find(Role::Source, other, it->rank, it->name);
    };
    const auto table = std::ranges::find_if(sources, is_table);
    if (table == sources.end() || has_same_inputs(step) ||
        inputs_of(candidate_, step) == inputs_of(candidate_, other))
      return;
    plan_.doubt(step,
                fmt::format("the ranks cut other windows than the reference from the table made at "
                            "{}, and only its rows are followed. Take the windows from a "
                            "DataLoader, or give the reference the same ones",
                            lines_of({{*table}})));
  }

  const RunData& theirs_;
  const RunData& own_;
  const RunLog& candidate_;
  const RunLog& probe_;
  const DataChoice& choice_;
  DataPlan plan_;
};

}  // namespace

DataPlan plan_data(const RunLog& candidate, const RunLog& probe, const DataChoice& choice) {
  std::set<std::string> constants;
  std::ranges::set_intersection(constants_of(candidate), constants_of(probe),
                                std::inserter(constants, constants.end()));
  const bool leaves_derived = !choice.takes_derived && has_derived(candidate) && has_derived(probe);
  const RunData theirs(candidate, constants, leaves_derived);
  const RunData own(probe, constants, leaves_derived);
  return Planner(theirs, own, choice).run();
}

}  // namespace rankwise::check
