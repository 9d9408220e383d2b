#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "checker/check/activations.h"
#include "checker/check/gradients.h"

// Tests for mistakes that the numbers alone do not name.
namespace rankwise::check {

inline constexpr std::array<std::string_view, 5> kAcceptableMistakes = {
    "batch_statistics", "duplicated_data", "local_constants", "local_loss", "token_weighting"};

/// A module that drew other random numbers when backward recomputed it.
std::optional<Judgement> find_wrong_recomputation(const RunComparison& runs, int step);

/// A model that a rank runs in eval mode, where the reference's has dropout.
std::optional<Judgement> find_eval_mode(const RunComparison& runs, int step);

/// The hypothesis that each data-parallel rank works as if it were alone, and the ranks average.
struct SplitTest {
  std::string mistake;
  /// Reads on from a finding's detail.
  std::string explanation;
  std::string remedy;
  /// Of the gradients, against that average.
  std::vector<Judgement> judgements;
};

/// Nothing unless the reference has run on each rank's rows, and that gives another result.
std::optional<SplitTest> test_split(const RunComparison& runs,
                                    const std::vector<Gradient>& gradients, const Forward& forward);

}  // namespace rankwise::check
