#pragma once

#include <set>
#include <string>
#include <vector>

#include "checker/check/contents.h"
#include "checker/check/data_ranks.h"

namespace rankwise::check {

/// The sources of a run that are data. What both runs have as a constant, such as class weights, is
/// program, and so may be what NumPy or Python derives from the others.
class RunData {
 public:
  RunData(const RunLog& log, std::set<std::string> constants, bool leaves_derived)
      : log_(log), constants_(std::move(constants)), leaves_derived_(leaves_derived) {}

  const RunLog& log() const { return log_; }
  bool leaves_derived() const { return leaves_derived_; }

  std::vector<DataRank> shares(int step) const;
  Entries sources(int step) const;
  Contents contents(int step) const { return contents_of(log_, sources(step)); }
  /// In the global batch.
  int64_t rows(int step) const;
  /// Padding depends on the split, so batches of uneven lengths cannot be held to stay the same.
  bool is_ragged() const;

 private:
  const RunLog& log_;
  std::set<std::string> constants_;
  bool leaves_derived_;
};

Shape row_shape(const Entry* source);

/// In its first microbatch.
int64_t rows_of(const Slot& slot);

/// The user's lines that make them, for a message.
std::string lines_of(const std::vector<Slot>& slots);

}  // namespace rankwise::check
