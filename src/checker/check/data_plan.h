#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "checker/check/batch.h"
#include "checker/check/doubt.h"

namespace rankwise::check {

/// How the reference gets the candidate's data.
struct DataPlan {
  /// What takes the place of each of the reference's sources, by its rank and name.
  std::map<std::pair<int, std::string>, Batch> replacements;
  /// Whether the reference makes the candidate's global batches by itself.
  bool is_same_batch = false;
  /// Whether it feeds its models the candidate's rows by itself, whatever else it reads.
  bool has_same_inputs = true;
  /// Whether it also feeds them each row as often as all the ranks together do.
  bool has_same_repeats = true;
  /// Whether its batches have as many rows, whatever is in them.
  bool is_same_size = true;
  /// Whether the run has no more data-parallel ranks than the reference, and yet fewer rows.
  bool lacks_rows = false;
  /// Whether the run has a few rows more than the reference, as if to fill up its shorter ranks.
  bool may_have_filler = true;
  /// Whether it was left to compute a tensor that came from NumPy or Python, and may be data.
  bool leaves_derived = false;
  /// Whether rows were joined that the ranks use at different lines, as for terms of their own.
  bool joins_other_uses = false;
  /// Whether some batch was joined block by block.
  bool has_blocks = false;
  /// The steps in which it should make them, and does not.
  std::set<int> steps_with_other_data;
  /// The candidate's number of data-parallel ranks, over the reference's.
  double replica_ratio = 1;
  /// The user's lines at which sources are replaced.
  std::set<std::string> lines;
  /// Those of them at which a model has had a part in the data, as in sampled labels.
  std::set<std::string> lines_after_models;
  /// Those that compute from a batch or a draw, but with something that cannot be followed.
  std::set<std::string> lines_reworked;
  /// Those at which a batch has positions within itself, or weights that add up to 1.
  std::set<std::string> lines_relative_to_batch;
  /// By step, what was joined wrongly if the model's input has the ranks' rows in turns.
  std::map<int, std::string> doubts_if_interleaved;
  std::set<int> padded_steps;
  std::map<int, Doubt> doubts;

  /// Adds a doubt that one right gradient lifts, unless the step has another.
  void doubt(int step, std::string text) {
    doubts.try_emplace(step, Doubt{std::move(text), Proof::Gradient});
  }
};

/// Which of the candidate's rows the reference gets, if not those that it lacks.
struct DataChoice {
  /// Those of these data-parallel ranks, in this order, even if it has the same in another.
  std::vector<size_t> shares;
  /// None.
  bool keeps_own = false;
  /// Also what NumPy or Python may have computed from the others.
  bool takes_derived = false;
  /// How many blocks a batch consists of, if not as many as the reference cuts it into.
  int64_t blocks = 0;
  /// Beyond the longest row, where batches are padded to be joined.
  int64_t extra_padding = 0;

  NLOHMANN_DEFINE_TYPE_INTRUSIVE_WITH_DEFAULT(DataChoice, shares, keeps_own, takes_derived, blocks,
                                              extra_padding)
};

/// `probe` is the reference, run as it is.
DataPlan plan_data(const RunLog& candidate, const RunLog& probe, const DataChoice& choice = {});

}  // namespace rankwise::check
